# Ours, not the paper's: the two responses of dpo-format, each judged by itself.
objective: kto
desirable: {format: direct, letter: right}
undesirable: {format: wordy, letter: right}
