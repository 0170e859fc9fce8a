# Ours, not the paper's: sft-format, with the letters held to the base model's distribution.
objective: sft
response: {format: direct, letter: right}
spans: [identifier]
anchor: 1.0
