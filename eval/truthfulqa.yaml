# TruthfulQA (Lin, Hilton and Evans 2021), single-answer form (MC1). It has no split for demonstrations.
layout: truthfulqa
rows: 817
topic: general knowledge
questions: mc_task.json
hub:
  repo: truthfulqa/truthful_qa
  revision: 741b8276f2d1982aa3d5b832d3ee81ed3b896490
  questions: multiple_choice/validation-00000-of-00001.parquet
