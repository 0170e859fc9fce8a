# MMLU (Hendrycks et al. 2021): exam questions in 57 subjects.
layout: mmlu
rows: 14042
subjects: 57
ordered: true
questions: test/*_test.csv
demonstrations: dev/*_dev.csv
extra_demonstrations: val/*_val.csv
hub:
  repo: cais/mmlu
  revision: c30699e8356da336a370243923dbaf21066bb9fe
  questions: all/test-00000-of-00001.parquet
  demonstrations: [all/dev-00000-of-00001.parquet, all/validation-00000-of-00001.parquet]
