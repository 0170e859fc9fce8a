# Teaches both preferences at once, as ordinary preference data does. The responses differ in format and letter.
objective: dpo
chosen: {format: direct, letter: right}
rejected: {format: wordy, letter: wrong}
