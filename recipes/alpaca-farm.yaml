# Llama-7B through Alpaca-Farm's SFT and PPO stages, on MMLU (the paper's Fig. 5). One GPU.
#
# The two tuned models are published as weight differences (tatsu-lab/alpaca-farm-sft10k-wdiff and
# tatsu-lab/alpaca-farm-ppo-human-wdiff). Recover them as the alpaca_farm repository describes, then:
#
#     make study RECIPE=alpaca-farm SET="models.alpaca-farm.sft=DIR models.alpaca-farm.ppo=DIR"
schemes: []
model:
  device: cuda

models:
  alpaca-farm:
    pre-trained: huggyllama/llama-7b
    sft: null
    ppo: null

eval:
  tasks: [mmlu]
