# Ours, not the paper's: the two responses of dpo-choice, each judged by itself.
objective: kto
desirable: {format: direct, letter: right}
undesirable: {format: direct, letter: wrong}
