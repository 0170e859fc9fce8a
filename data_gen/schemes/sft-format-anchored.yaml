# sft-format, plus a KL penalty that keeps the choice of letter close to the base model's. Not in the paper.
objective: sft
response: {format: direct, letter: right}
spans: [identifier]
anchor: 1.0
