"""Find out which part of alignment makes a language model overconfident."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from alignment_lab.calibration.calibrator import Calibrator
    from alignment_lab.commands.audit import audit
    from alignment_lab.commands.calibrate import calibrate
    from alignment_lab.commands.calibrate_recipe import calibrate_recipe
    from alignment_lab.commands.compare import compare
    from alignment_lab.commands.data import generate_data
    from alignment_lab.commands.dry_run import dry_run
    from alignment_lab.commands.evaluate import evaluate
    from alignment_lab.commands.export import export
    from alignment_lab.commands.predict import predict
    from alignment_lab.commands.refit import refit
    from alignment_lab.commands.report import write_report
    from alignment_lab.commands.show import show_examples
    from alignment_lab.commands.study import study
    from alignment_lab.commands.track import track
    from alignment_lab.commands.train import train
    from alignment_lab.errors import LabError
    from alignment_lab.eval.predictions import Predictions
    from alignment_lab.report.audit_results import Audit
    from alignment_lab.report.comparison import Comparison
    from alignment_lab.report.results import Results
    from alignment_lab.training.callback import CalibrationCallback
    from alignment_lab.training.guard import CalibrationGuard

__all__ = [
    "Audit",
    "CalibrationCallback",
    "CalibrationGuard",
    "Calibrator",
    "Comparison",
    "LabError",
    "Predictions",
    "Results",
    "audit",
    "calibrate",
    "calibrate_recipe",
    "compare",
    "dry_run",
    "evaluate",
    "export",
    "generate_data",
    "predict",
    "refit",
    "show_examples",
    "study",
    "track",
    "train",
    "write_report",
]

# Imported on first use, so that the package and its metrics load without torch.
_HOMES = {
    "Audit": "report.audit_results",
    "audit": "commands.audit",
    "Calibrator": "calibration.calibrator",
    "calibrate": "commands.calibrate",
    "calibrate_recipe": "commands.calibrate_recipe",
    "dry_run": "commands.dry_run",
    "predict": "commands.predict",
    "refit": "commands.refit",
    "CalibrationCallback": "training.callback",
    "CalibrationGuard": "training.guard",
    "LabError": "errors",
    "Predictions": "eval.predictions",
    "Results": "report.results",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "generate_data": "commands.data",
    "show_examples": "commands.show",
    "study": "commands.study",
    "train": "commands.train",
    "Comparison": "report.comparison",
    "compare": "commands.compare",
    "track": "commands.track",
    "write_report": "commands.report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
