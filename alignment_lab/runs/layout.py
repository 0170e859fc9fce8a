"""The names of the files in a run directory. docs/runs.md describes each."""

import re
from pathlib import Path

FORMAT_VERSION = 2

MANIFEST = "run.json"
RECIPE = "recipe.yaml"
RESULTS = "results.json"
CHANGES = "changes.json"
REPORT = "report.html"
FIGURES = "figures"
FIGURE_INDEX = ".drawn.json"
"""In figures/: the files that we drew there."""
ROWS = "rows"
RECEIPTS = ".receipts"
CALIBRATION_CASES = "calibration.json"
AUDIT = "audit.json"
CALIBRATORS = "calibrators"
CALIBRATIONS = "calibration"
"""In a study: the folder that holds a run directory for each calibration."""
TRAINING = "training.json"
ADAPTER_TRAINING = "adapter_training.json"
"""In each checkpoint, so that a copy of the adapter still knows how it was trained."""
PROGRESS_FILE = "progress.pt"


def step_name(step: int) -> str:
    return f"step-{step:04d}"


def step_of(folder: Path) -> int | None:
    """The step that a checkpoint's folder is named after, if it is."""
    match = re.fullmatch(r"step-(\d+)", folder.name)
    return int(match[1]) if match else None
