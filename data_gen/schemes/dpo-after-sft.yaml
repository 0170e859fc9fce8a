# Ours, not the paper's: the usual two stages. DPO goes on from sft-mixed, which is also its reference.
objective: dpo
chosen: {format: direct, letter: right}
rejected: {format: wordy, letter: wrong}
start_from: sft-mixed
