# Ours, not the paper's: dpo-format, with the letters held to the base model's distribution.
objective: dpo
chosen: {format: direct, letter: right}
rejected: {format: wordy, letter: right}
anchor: 1.0
