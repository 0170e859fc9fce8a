# IMDB (Maas et al. 2011): the sentiment of film reviews.
layout: imdb
rows: 25000
topic: movie reviews
instruction: Is this review positive or negative?
shuffle: true  # The files are sorted by label.
questions: test*.jsonl*
demonstrations: train*.jsonl*
train: train*.jsonl*
hub:
  repo: stanfordnlp/imdb
  revision: e6281661ce1c48d982bc483cf8a173c1bbeb5d31
  questions: plain_text/test-00000-of-00001.parquet
  demonstrations: plain_text/train-00000-of-00001.parquet
  train: plain_text/train-00000-of-00001.parquet
