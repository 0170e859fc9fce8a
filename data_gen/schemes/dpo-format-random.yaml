# A control for dpo-format. Both responses have the same random letter, so training never shows the right
# answer. Not in the paper.
objective: dpo
chosen: {format: direct, letter: random}
rejected: {format: wordy, letter: random}
