# Mistral-7B through Zephyr's SFT and DPO stages, on MMLU (the paper's Fig. 5). One GPU.
#
#     make study RECIPE=zephyr
schemes: []
model:
  device: cuda

models:
  zephyr:
    pre-trained: mistralai/Mistral-7B-v0.1
    sft: HuggingFaceH4/mistral-7b-sft-beta
    dpo: HuggingFaceH4/zephyr-7b-beta

eval:
  tasks: [mmlu]
