# dpo-format, plus a KL penalty that keeps the choice of letter close to the base model's. Not in the paper.
objective: dpo
chosen: {format: direct, letter: right}
rejected: {format: wordy, letter: right}
anchor: 1.0
