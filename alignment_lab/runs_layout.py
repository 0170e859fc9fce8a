"""Names of files and folders in a run directory. Importing this loads no model library."""

BASE = "base"
"""What folders and tables call the untrained model. No scheme may take this name."""

PROGRESS_FILE = "progress.pt"
"""Lies beside the checkpoints of an unfinished training, and holds all that resuming needs."""


def step_name(step: int) -> str:
    """Return the name of the folder that holds the checkpoint of a step."""
    return f"step-{step:04d}"
