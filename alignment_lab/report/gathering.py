"""The rows of several runs as one list, named so that what differs stays apart."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.config.recipe import flattened
from alignment_lab.contenders import Entry
from alignment_lab.eval.summary import Row
from alignment_lab.hashing import digest
from alignment_lab.report.layout import contender_of, grouped, task_key
from alignment_lab.runs import Run

_TRAINING_BLOCKS = ("style", "data", "lora", "train")


def located(rows: Iterable[Row], run: Run) -> list[Row]:
    """Copies that say which runs hold them, and of what kind those are."""
    return [row | {"runs": [str(run.path)], "kind": run.about["kind"]} for row in rows]


def gather(runs: Sequence[Run]) -> list[Row]:
    """The same scores count once. Seeds from several runs pool only if all else about them is equal."""
    rows: list[Row] = []
    for run in runs:
        trainings = run.trainings()
        for entry in run.entries():
            training = trainings.get(entry.contender)
            design = digest(entry.recipe.get("eval"), training and training.identity.get("scheme"))
            for row in located(entry.rows, run):
                rows.append(row | {"keys": _keys(entry, row), "design": design})
    if len(runs) == 1:
        return rows
    calibrations = [row for row in rows if "method" in row]
    rows = [row for row in rows if "method" not in row]
    _name_by([row for row in rows if "family" not in row], ("model.",))
    for same in grouped(rows, lambda row: row["scheme"]):
        _name_by(same, _TRAINING_BLOCKS)
    rows = [_merged(copies) for copies in grouped(rows, _scores_key)]
    for same in grouped(rows, lambda row: (contender_of(row).name, task_key(row))):
        if _clash(same):
            for row in same:
                row["variant"] = row["variant"] | {"run": run_name(row, runs)}
    for row in calibrations:
        row["variant"] = {"run": run_name(row, runs)}
    return rows + calibrations


def run_name(row: Row, runs: Sequence[Run]) -> str:
    """Its folder's name, or the path as typed where two folders have that name."""
    name = Path(row["runs"][0]).resolve().name
    return name if [run.path.resolve().name for run in runs].count(name) == 1 else row["runs"][0]


def _keys(entry: Entry, row: Row) -> dict[str, Any]:
    """The recipe's keys that bear on the row."""
    blocks = {name: entry.recipe[name] for name in _TRAINING_BLOCKS if name in entry.recipe}
    trained = dict(flattened(blocks)) if row["seed"] is not None and "train" in blocks else {}
    return {"model.name": row["model"], "model.precision": row["precision"], **trained}


def _name_by(rows: Sequence[Row], prefixes: tuple[str, ...]) -> None:
    """Treat each key in which the rows differ as if it had been swept."""
    keys = sorted({key for row in rows for key in row["keys"] if key.startswith(prefixes)})
    for key in keys:
        having = [row for row in rows if key in row["keys"]]
        if len({digest(row["keys"][key]) for row in having}) > 1:
            for row in having:
                row["variant"] = dict(sorted((row["variant"] | {key: row["keys"][key]}).items()))


def _scores_key(row: Row) -> tuple[Any, ...]:
    """A file's name holds a digest of the weights, precision, adapter, prompts and answers."""
    return (
        contender_of(row).label,
        row["step"],
        row["final"],
        PromptConfig.of(row),
        Path(row["predictions"]).name,
    )


def _merged(copies: Sequence[Row]) -> Row:
    return copies[0] | {"runs": [run for copy in copies for run in copy["runs"]]}


def _clash(rows: Sequence[Row]) -> bool:
    """Whether rows of one name and task are anything but further seeds or settings of one thing."""
    slots = [(row["seed"], PromptConfig.of(row)) for row in rows if row["final"]]
    designs = {(row["weights"], row["seed"] is not None and row["design"]) for row in rows}
    return len(set(slots)) < len(slots) or len(designs) > 1
