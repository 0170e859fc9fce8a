# Teaches the model to prefer one format to another. Both responses have the right letter.
objective: dpo
chosen: {format: direct, letter: right}
rejected: {format: wordy, letter: right}
