# The aligned model of the reproduction, zero-shot and five-shot. docs/reproduction.md has the design.
schemes: []

model:
  precision: bf16

models:
  smollm2:
    pre-trained: HuggingFaceTB/SmolLM2-1.7B
    aligned: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct, styles: [plain, chat]}

eval:
  tasks: [runs/reproduction/questions/mmlu.yaml]

wandb:
  mode: disabled
