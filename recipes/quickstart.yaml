# The six schemes on a small model and the two embedded tasks, on any CPU:
#
#     make study
#
# A demonstration, not evidence: the model is at chance, and each scheme stops at its own step.
model:
  name: HuggingFaceTB/SmolLM2-135M

data:
  questions: 256

train:
  learning_rate: 5.0e-4
  warmup_steps: 4
  max_steps: 48
  stop_loss: 0.05
  dpo:
    beta: 0.5
  kto:
    beta: 0.5

eval:
  tasks: [word_picking, general_knowledge]
  limit: 160
  checkpoint_limit: 20
