# Score Llama-7B on MMLU before alignment, after Alpaca-Farm's SFT stage and after its PPO stage (the paper's
# Fig. 5). It needs one GPU of 24 GB.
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
