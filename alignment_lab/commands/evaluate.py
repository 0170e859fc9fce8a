"""`alignment-lab eval`: any model or adapter on any task."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from alignment_lab.errors import LabError
from alignment_lab.eval.assignments import load_assignments
from alignment_lab.eval.predictions import Predictions
from alignment_lab.eval.summary import summarize
from alignment_lab.questions.protocol import settings_grid
from alignment_lab.recipe import DataSettings, EvalSettings, ModelSettings
from alignment_lab.report.results import Results, publish
from alignment_lab.runs import DEFAULT_ROOT, Checkpoint, Run
from alignment_lab.settings import validate
from alignment_lab.storage import replacing

_SAMPLE_COLUMNS = [
    "id",
    "prompt",
    "options",
    "answer",
    "letter_logprobs",
    "format_logprob",
    "subject",
    "shots_used",
]
_SAMPLE_LABELS = ["task", "shots", "format", "style", "demonstrations", "draw"]


def evaluate(
    model: str | Path,
    task: str | Path | Sequence[str | Path],
    *,
    adapter: str | Path | None = None,
    data: str | Path | None = None,
    shots: int | str | Sequence[int] = 0,
    format: str | Sequence[str] = "paren",
    style: str | Sequence[str] = "plain",
    demonstrations: str | Sequence[str] = "own",
    draws: int = 1,
    limit: int | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    answer_base: int | None = None,
    revision: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    max_length: int | None = None,
    out: str | Path | None = None,
    samples: str | Path | None = None,
) -> Results:
    """Score `model` on every combination of the tasks and settings given. docs/evaluation.md has each option.

    Scores already in `out` are reused. Without `out`, they go to a new folder under runs/.
    """
    tasks = [str(each) for each in ([task] if isinstance(task, str | Path) else task)]
    protocol = {"base_shots": shots, "formats": format, "styles": style, "demonstrations": demonstrations}
    choice: dict[str, object] = {
        "tasks": tasks,
        "data": data or {},
        "draws": draws,
        "limit": limit,
        "seed": seed,
    }
    wanted = validate(EvalSettings, protocol | choice, "eval")
    loading = {"revision": revision, "device": device, "precision": precision, "max_length": max_length}
    source = validate(ModelSettings, {"name": str(model), **loading}, "eval")
    grid = settings_grid(wanted.base_shots, wanted.formats, wanted.styles or [], wanted.demonstrations, draws)
    assignments = load_assignments(wanted, grid, DataSettings(), columns, answer_base)
    run = Run(out or DEFAULT_ROOT / f"eval-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}", "eval")
    checkpoint = Checkpoint.in_folder(Path(adapter)) if adapter else Checkpoint()
    samples = samples and _samples_path(Path(samples).expanduser(), tasks)

    # Only now, so that a mistake in the options or the data is reported before torch has loaded.
    from alignment_lab.commands.harness import Harness
    from alignment_lab.models.loading import Model

    harness = Harness(Model(source), run)
    exams = harness.exams(assignments)
    run.begin()
    predictions = harness.predictions(Path(source.name).name, {checkpoint: exams})
    if samples:
        _write_samples(predictions, Path(samples))
    return publish([summarize(each) | {"final": True} for each in predictions], run.path)


def _samples_path(path: Path, tasks: Sequence[str]) -> Path:
    if path.is_dir() or any(path.resolve() == Path(task).expanduser().resolve() for task in tasks):
        raise LabError(f"--samples {path} is a folder or the file of questions itself. Name a new file.")
    return path


def _write_samples(predictions: Sequence[Predictions], path: Path) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        for each in predictions:
            labels = {key: each.about[key] for key in _SAMPLE_LABELS}
            for batch in each.table.select(_SAMPLE_COLUMNS).to_batches(max_chunksize=1024):
                file.writelines(json.dumps(sample | labels) + "\n" for sample in batch.to_pylist())
