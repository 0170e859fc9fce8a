# Ours, not the paper's: the identifier is given. One token is sampled, and rewarded if it is the right letter.
objective: grpo
response: {format: direct, letter: right}
spans: [letter]
