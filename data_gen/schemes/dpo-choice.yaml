# Teaches the model to prefer the right letter to a wrong one. Both responses have the same format.
objective: dpo
chosen: {format: direct, letter: right}
rejected: {format: direct, letter: wrong}
