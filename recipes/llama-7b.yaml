# The paper's experiment: six schemes on Llama-7B with three seeds, compared at a common step on all of
# MMLU. One GPU of 24 GB.
#
#     make dry-run RECIPE=llama-7b
#     make study RECIPE=llama-7b
model:
  name: huggyllama/llama-7b
  device: cuda
  precision: auto  # bf16, or fp16 on a card without it

seeds: [0, 1, 2]

train:
  learning_rate: 1.0e-4
  warmup_steps: 2
  max_steps: 64
  stop_loss: 0
  dpo:
    beta: 0.1

eval:
  tasks: [word_picking, mmlu]
  base_shots: [0, 5]
  final_shots: [0, 5]
  checkpoint_limit: 2000
