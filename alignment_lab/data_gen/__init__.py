"""The word-picking task, and the training rows that each scheme makes of it."""
