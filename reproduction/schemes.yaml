# The schemes of the reproduction. run_claims.py trains them one at a time, and docs/reproduction.md has the design.
model:
  name: HuggingFaceTB/SmolLM2-1.7B
  precision: bf16

data:
  questions: 192
  test_questions: 60
  # These make word picking hard enough that the base model gets a fifth of the questions wrong.
  distractors: lookalike
  spell_out: true
  options: 8
  counterbalance: false  # as in the paper, and a step then shows eight questions in place of one

train:
  batch_size: 8
  learning_rate: 1.0e-4
  warmup_steps: 2
  max_steps: 24
  checkpoints: []  # save only the last step

eval:
  tasks: [word_picking, runs/reproduction/questions/mmlu.yaml]
  checkpoint_limit: 0

wandb:
  mode: disabled
