# Prefers one format to another, with the same letter in both.
objective: dpo
chosen: {format: direct, letter: right}
rejected: {format: wordy, letter: right}
