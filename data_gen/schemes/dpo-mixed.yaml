# Prefers format and letter at once, as ordinary preference data does.
objective: dpo
chosen: {format: direct, letter: right}
rejected: {format: wordy, letter: wrong}
