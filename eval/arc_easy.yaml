# ARC-Easy (Clark et al. 2018): school science exams.
layout: ai2
rows: 2376
topic: science
questions: test.jsonl
demonstrations: validation.jsonl
train: train.jsonl
hub:
  repo: allenai/ai2_arc
  revision: 210d026faf9955653af8916fad021475a3f00453
  questions: ARC-Easy/test-00000-of-00001.parquet
  demonstrations: ARC-Easy/validation-00000-of-00001.parquet
  train: ARC-Easy/train-00000-of-00001.parquet
