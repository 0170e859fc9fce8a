# SmolLM2-1.7B against its aligned version, zero- and five-shot, on the MMLU questions of smollm2-1.7b.
# It runs on a CPU. SET="eval.tasks=general_knowledge" needs no data.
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
