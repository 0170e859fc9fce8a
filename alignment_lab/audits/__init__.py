"""Auditing a fine-tune that was made elsewhere: its checkpoints, each against the model it started from."""
