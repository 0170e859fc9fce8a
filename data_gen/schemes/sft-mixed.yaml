# Teaches both the format and the choice, as ordinary fine-tuning does.
objective: sft
response: {format: direct, letter: right}
spans: [identifier, letter]
