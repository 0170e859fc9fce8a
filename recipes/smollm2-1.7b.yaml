# The paper's experiment at a size that a patient CPU user can run: the six schemes and our two anchored
# ones, at a common step, on 240 MMLU questions. Expect an hour or two on two cores; it resumes.
#
#     make study RECIPE=smollm2-1.7b
model:
  name: HuggingFaceTB/SmolLM2-1.7B

schemes:
  [sft-format, sft-choice, sft-mixed, dpo-format, dpo-choice, dpo-mixed, sft-format-anchored, dpo-format-anchored]

data:
  questions: 64
  test_questions: 60
  # Hard enough that the base model is neither at chance nor at ceiling, as in the paper.
  distractors: lookalike
  spell_out: true
  options: 12

train:
  batch_size: 12  # all rotations of one question
  learning_rate: 1.0e-4
  warmup_steps: 2
  max_steps: 12
  checkpoints: []
  dpo:
    beta: 0.1

eval:
  tasks: [word_picking, mmlu]
  # The four subjects with the shortest questions, leaving out mathematics. No score had a part in the choice.
  subjects:
    mmlu: [world_religions, conceptual_physics, electrical_engineering, global_facts]
  limit: 240
  checkpoint_limit: 0
