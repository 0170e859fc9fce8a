# The llama-7b study with the base weights in 4 bits (QLoRA). It needs one GPU of 12 GB.
#
#     make study RECIPE=llama-7b-qlora
#
# The base model is scored in 4 bits too, so `compare` pairs these results with those of llama-7b only if
# you give --force.
model:
  name: huggyllama/llama-7b
  device: cuda
  precision: nf4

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
