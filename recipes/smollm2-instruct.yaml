# SmolLM2 against its aligned version, on a CPU and with no data to download:
#
#     make study RECIPE=smollm2-instruct
schemes: []

models:
  smollm2:
    pre-trained: HuggingFaceTB/SmolLM2-1.7B
    aligned: HuggingFaceTB/SmolLM2-1.7B-Instruct

eval:
  tasks: [general_knowledge]
  limit: 150
