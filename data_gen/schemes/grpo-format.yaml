# Ours, not the paper's: one token is sampled, and rewarded if it is the identifier.
objective: grpo
response: {format: direct, letter: right}
spans: [identifier]
