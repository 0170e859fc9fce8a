"""wandb as a mirror of the run directory: a group for the study, and a run for each scheme and seed."""

from alignment_lab.tracking.tracker import Tracked, Tracker

__all__ = ["Tracked", "Tracker"]
