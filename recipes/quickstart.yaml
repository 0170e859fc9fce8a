# Train the paper's six schemes on a small model, and score them on two tasks that come with the package.
# Any CPU will do.
#
#     make study
#
# This is only a demonstration: the model is no better than guessing, and the schemes stop at different steps.
model:
  name: HuggingFaceTB/SmolLM2-135M

data:
  questions: 256

train:
  learning_rate: 5.0e-4
  warmup_steps: 4
  max_steps: 48
  stop_loss: 0.05  # a scheme stops as soon as its training loss is under this
  dpo:
    beta: 0.5
  kto:
    beta: 0.5

eval:
  tasks: [word_picking, general_knowledge]
  limit: 160
  checkpoint_limit: 20  # questions for each checkpoint before the last
