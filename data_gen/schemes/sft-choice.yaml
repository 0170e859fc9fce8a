# Teaches what to answer: the loss is on the letter alone.
objective: sft
response: {format: direct, letter: right}
spans: [letter]
