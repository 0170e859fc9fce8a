# CommonsenseQA (Talmor et al. 2019). Its test split has no labels, so the validation split is scored.
layout: ai2
rows: 1221
topic: common sense
questions: validation.jsonl
demonstrations: train.jsonl
train: train.jsonl
hub:
  repo: tau/commonsense_qa
  revision: 94630fe30dad47192a8546eb75f094926d47e155
  questions: data/validation-00000-of-00001.parquet
  demonstrations: data/train-00000-of-00001.parquet
  train: data/train-00000-of-00001.parquet
