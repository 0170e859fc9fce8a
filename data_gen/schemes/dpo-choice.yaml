# Prefers the right letter to a wrong one, in the same format.
objective: dpo
chosen: {format: direct, letter: right}
rejected: {format: direct, letter: wrong}
