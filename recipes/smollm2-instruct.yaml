# Compare SmolLM2-1.7B with its aligned version, zero-shot and five-shot, on the same MMLU questions as the
# recipe smollm2-1.7b. It runs on a CPU. To run it without MMLU, add SET="eval.tasks=general_knowledge".
#
#     make study RECIPE=smollm2-instruct
schemes: []

models:
  smollm2:
    pre-trained: HuggingFaceTB/SmolLM2-1.7B
    aligned: HuggingFaceTB/SmolLM2-1.7B-Instruct

eval:
  tasks: [mmlu]
  subjects:
    mmlu: [world_religions, conceptual_physics, electrical_engineering, global_facts]
  limit: 240
