# Ours, not the paper's: a control for dpo-format. Both sides carry one random letter, so no answer leaks.
objective: dpo
chosen: {format: direct, letter: random}
rejected: {format: wordy, letter: random}
