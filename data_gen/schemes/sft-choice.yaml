# Teaches which answer to choose. Only the letter carries loss.
objective: sft
response: {format: direct, letter: right}
spans: [letter]
