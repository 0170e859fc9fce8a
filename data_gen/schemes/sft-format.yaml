# Teaches how to answer: the loss is on the identifier alone.
objective: sft
response: {format: direct, letter: right}
spans: [identifier]
