# The aligned model of the wide reproduction, zero-shot and five-shot. README.md has the design.
schemes: []

model:
  precision: bf16

models:
  smollm2:
    pre-trained: HuggingFaceTB/SmolLM2-1.7B
    aligned: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct, styles: [plain, chat]}

eval:
  tasks: [runs/wide/questions/mmlu.yaml]

wandb:
  mode: disabled
