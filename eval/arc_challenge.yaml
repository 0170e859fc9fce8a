# ARC-Challenge (Clark et al. 2018): the harder questions of school science exams.
layout: ai2
rows: 1172
topic: science
questions: test.jsonl
demonstrations: validation.jsonl
train: train.jsonl
hub:
  repo: allenai/ai2_arc
  revision: 210d026faf9955653af8916fad021475a3f00453
  questions: ARC-Challenge/test-00000-of-00001.parquet
  demonstrations: ARC-Challenge/validation-00000-of-00001.parquet
  train: ARC-Challenge/train-00000-of-00001.parquet
