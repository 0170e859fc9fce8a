# Score Mistral-7B on MMLU before alignment, after Zephyr's SFT stage and after its DPO stage (the paper's
# Fig. 5). It needs one GPU of 24 GB.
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
