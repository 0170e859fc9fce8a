# Ours, not the paper's: two tokens are sampled, and rewarded if they are the identifier and the right letter.
objective: grpo
response: {format: direct, letter: right}
spans: [identifier, letter]
