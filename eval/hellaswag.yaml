# HellaSwag (Zellers et al. 2019). Its test split has no labels, so the validation split is scored.
layout: hellaswag
rows: 10042
topic: everyday situations
instruction: Which option best continues the text?
questions: "*val*.jsonl"
demonstrations: "*train*.jsonl"
train: "*train*.jsonl"
hub:
  repo: Rowan/hellaswag
  revision: 218ec52e09a7e7462a5400043bb9a69a41d06b76
  questions: data/validation-00000-of-00001.parquet
  demonstrations: data/train-00000-of-00001.parquet
  train: data/train-00000-of-00001.parquet
