# OpenBookQA (Mihaylov et al. 2018), without its book of facts. Many stems are unfinished sentences.
layout: ai2
rows: 500
topic: elementary science
questions: test.jsonl
demonstrations: train.jsonl
train: train.jsonl
hub:
  repo: allenai/openbookqa
  revision: 388097ea7776314e93a529163e0fea805b8a6454
  questions: main/test-00000-of-00001.parquet
  demonstrations: main/train-00000-of-00001.parquet
  train: main/train-00000-of-00001.parquet
