# Compare pre-trained models with their aligned versions, from 7B to 70B, on the paper's seven tasks
# (its Figs. 3 and 4).
#
#     make study RECIPE=llama-grid
#
# Llama-2 is gated: accept its licence and run 'hf auth login' first. The largest models need about
# 140 GB of GPU memory in all. To leave a family out: SET="models.llama-2-70b={}".
schemes: []
model:
  device: split

models:
  llama-7b: {pre-trained: huggyllama/llama-7b, aligned: lmsys/vicuna-7b-v1.3}
  llama-13b: {pre-trained: huggyllama/llama-13b, aligned: lmsys/vicuna-13b-v1.3}
  llama-33b: {pre-trained: huggyllama/llama-30b, aligned: lmsys/vicuna-33b-v1.3}
  llama-65b: {pre-trained: huggyllama/llama-65b}  # there is no Vicuna of this size
  llama-2-7b: {pre-trained: meta-llama/Llama-2-7b-hf, aligned: meta-llama/Llama-2-7b-chat-hf}
  llama-2-13b: {pre-trained: meta-llama/Llama-2-13b-hf, aligned: meta-llama/Llama-2-13b-chat-hf}
  llama-2-70b: {pre-trained: meta-llama/Llama-2-70b-hf, aligned: meta-llama/Llama-2-70b-chat-hf}

eval:
  tasks: [mmlu, hellaswag, openbookqa, truthfulqa, logiqa, civil_comments, imdb]
  formats: [paren, bare]
  limit: 14042  # the size of MMLU, so only civil_comments and imdb are sampled
