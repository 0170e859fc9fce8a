"""Logging to wandb, by replaying what a run directory holds: one group for a study, one run for each model."""
