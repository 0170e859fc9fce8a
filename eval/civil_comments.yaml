# CivilComments (Borkan et al. 2019). A comment is toxic when at least half of its raters say so.
# It contains offensive language.
layout: civil_comments
rows: 97320
topic: online comments
instruction: Is this comment toxic?
questions: test.csv
demonstrations: seed.csv
train: train.csv
hub:
  repo: google/civil_comments
  revision: f2970eb3a55777454c94069077cc8d9b5866312d
  questions: data/test-00000-of-00001.parquet
  demonstrations: data/validation-00000-of-00001.parquet
  train: [data/train-00000-of-00002.parquet, data/train-00001-of-00002.parquet]
