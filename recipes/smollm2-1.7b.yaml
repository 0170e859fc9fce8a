# The paper's experiment, small enough for a CPU with 16 GB. It trains the six schemes and our two anchored
# ones for the same number of steps, and scores them on 240 MMLU questions. If it is interrupted, run it again.
#
#     make study RECIPE=smollm2-1.7b
model:
  name: HuggingFaceTB/SmolLM2-1.7B

schemes:
  [sft-format, sft-choice, sft-mixed, dpo-format, dpo-choice, dpo-mixed, sft-format-anchored, dpo-format-anchored]

data:
  questions: 64
  test_questions: 60
  # These make word picking hard enough that the base model gets some questions wrong, as in the paper.
  distractors: lookalike
  spell_out: true
  options: 12

train:
  batch_size: 12  # all rotations of one question
  learning_rate: 1.0e-4
  warmup_steps: 2
  max_steps: 12
  checkpoints: []  # save only the last step
  dpo:
    beta: 0.1

eval:
  tasks: [word_picking, mmlu]
  # The four subjects with the shortest questions, leaving out mathematics. They were not chosen by score.
  subjects:
    mmlu: [world_religions, conceptual_physics, electrical_engineering, global_facts]
  limit: 240
  checkpoint_limit: 0
