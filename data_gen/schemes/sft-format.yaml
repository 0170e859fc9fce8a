# Teaches the format of an answer. Only the identifier, the ' (' before the letter, carries loss.
objective: sft
response: {format: direct, letter: right}
spans: [identifier]
