"""`alignment-lab eval`: any model or adapter on any task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alignment_lab import distributed
from alignment_lab.config.schema import validate
from alignment_lab.contenders import Checkpoint, Entry
from alignment_lab.eval.assignments import questions_basis
from alignment_lab.eval.options import EvalOptions, listed
from alignment_lab.eval.samples import samples_destination, write_samples
from alignment_lab.eval.summary import summarize
from alignment_lab.report.results import Results, publish
from alignment_lab.runs import Run, new_folder


def evaluate(
    model: str | Path,
    task: str | Path | Sequence[str | Path],
    *,
    out: str | Path | None = None,
    samples: str | Path | None = None,
    **options: Any,
) -> Results:
    """Score `model` on every combination of the tasks and settings given.

    `options` are the command's, such as `adapter`, `data`, `shots`, `format`, `style` and `limit`:
    docs/evaluation.md lists them. Scores in `out` are reused; without it they go to a new folder in runs/.
    """
    wanted = validate(EvalOptions, {"name": model, "task": listed(task), **options}, "eval")
    assignments = wanted.assignments(wanted.tasks())
    destination = samples_destination(samples) if samples else None
    distributed.join(wanted.device)
    run = Run(out or new_folder("eval"), "eval")

    # Only now, so that a mistake in the options or the data is reported before torch has loaded.
    from alignment_lab.commands.harness import Harness
    from alignment_lab.models.loading import Model

    harness, checkpoint = (
        Harness(Model(wanted.loading(), wanted.adapter), run),
        Checkpoint.in_folder(wanted.adapter),
    )
    work = {checkpoint: harness.exams(assignments)}
    basis = distributed.on_main(lambda: harness.basis(checkpoint)) | questions_basis(
        assignments, wanted.choice()
    )
    run.begin(wanted.command("eval"), basis=basis)

    def finish() -> Results:
        predictions = harness.stored(work)
        if destination:
            write_samples(predictions, destination)
        rows = [summarize(each) | {"final": True} for each in predictions]
        entry = Entry(checkpoint.of, wanted.model_dump(mode="json"), rows)
        run.record_entry(entry)
        return publish([entry], run)

    with run.exclusively(checkpoint.of):
        harness.score(Path(wanted.name).name, work)
        return distributed.on_main(finish)
