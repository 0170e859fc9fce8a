# The paper's experiment: train six schemes on Llama-7B with three seeds, all for the same number of steps,
# and score them on all of MMLU. It needs one GPU of 24 GB.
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
  stop_loss: 0  # no scheme stops early
  dpo:
    beta: 0.1

eval:
  tasks: [word_picking, mmlu]
  base_shots: [0, 5]
  final_shots: [0, 5]
  checkpoint_limit: 2000  # questions for each checkpoint before the last
