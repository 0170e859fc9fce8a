# LogiQA (Liu et al. 2020): logical reasoning, translated from Chinese civil service exams.
layout: logiqa
rows: 651
topic: logical reasoning
questions: Test.txt
demonstrations: Eval.txt
train: Train.txt
hub:
  repo: lucasmccabe/logiqa
  # A commit of refs/convert/parquet: the main branch holds only a loading script.
  revision: fa9f9918fa81eca088805c1395d7f592f7755ae0
  questions: default/test/0000.parquet
  demonstrations: default/validation/0000.parquet
  train: default/train/0000.parquet
  warning: >-
    the hub's copy changes punctuation and cuts the first character from some options, in about 30 of
    the 651 questions. For results to publish, give the publisher's files with --data.
