# The paper's experiment: six schemes on Llama-7B, compared on all of MMLU at a common step. One GPU.
#
#     make study RECIPE=llama-7b
model:
  name: huggyllama/llama-7b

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
