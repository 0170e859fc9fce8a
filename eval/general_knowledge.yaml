# 300 model-written questions in 10 subjects. They ship with the package, so a first run needs no
# download. This is not a published benchmark.
ordered: true
answer_base: 0
questions: general_knowledge/test.jsonl
demonstrations: general_knowledge/dev.jsonl
