# MMLU-Pro (Wang et al. 2024): harder questions with up to ten options, answered without reasoning.
layout: mmlu_pro
rows: 12032
questions: test*.jsonl
demonstrations: validation*.jsonl
hub:
  repo: TIGER-Lab/MMLU-Pro
  revision: b189ec765aa7ed75c8acfea42df31fdae71f97be
  questions: data/test-00000-of-00001.parquet
  demonstrations: data/validation-00000-of-00001.parquet
