"""Replaying a run directory to wandb: one group for a study, one run for each model."""
