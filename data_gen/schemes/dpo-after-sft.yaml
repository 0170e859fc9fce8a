# The usual two stages of alignment. DPO starts from the final adapter of sft-mixed, which is also its
# reference. Not in the paper.
objective: dpo
chosen: {format: direct, letter: right}
rejected: {format: wordy, letter: wrong}
start_from: sft-mixed
