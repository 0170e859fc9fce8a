"""`alignment-lab compare`: each scheme against its base model, from stored predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from alignment_lab.errors import LabError, suggestion
from alignment_lab.eval.summary import Row
from alignment_lab.report import calibration_table
from alignment_lab.report.cautions import block_cautions, study_cautions
from alignment_lab.report.change_tables import sections
from alignment_lab.report.comparison import Comparison
from alignment_lab.report.differences import Analysis
from alignment_lab.report.gathering import gather
from alignment_lab.report.layout import task_name
from alignment_lab.report.table import level_table
from alignment_lab.runs import Run


def compare(
    runs: str | Path | Sequence[str | Path], *, by: str | None = None, force: bool = False
) -> Comparison:
    """Compare what these run directories hold so far. No model is loaded, and nothing is written.

    `by` lays a sweep out along one key. `force` pairs scores whose prompts or precision differ.
    """
    paths = [runs] if isinstance(runs, str | Path) else runs
    opened = list({run.path.resolve(): run for run in map(Run, paths)}.values())
    rows = gather(opened)
    if not rows:
        named = ", ".join(map(str, paths)) or "no run directory"
        raise LabError(f"Nothing has been scored in {named}. Give the --out of study, eval or calibrate.")
    key = _swept_key(by, rows) if by else None
    analysis = Analysis(rows, force)
    shown = {id(line) for each in analysis.differences for line in (each.line, each.baseline)}
    return Comparison(
        sections(analysis.differences, key),
        [*analysis.notes, *_unfinished(opened), *_cautions(analysis)],
        [
            replace(level_table(block), notes=[])
            for block in analysis.blocks
            if any(id(line) not in shown for line in block.lines)
        ],
    )


def _swept_key(wanted: str, rows: Sequence[Row]) -> str:
    """The key may be given by its last parts, if only one ends so."""
    swept = {key for row in rows for key in row["variant"]}
    found = [wanted] if wanted in swept else sorted(key for key in swept if key.endswith(f".{wanted}"))
    if len(found) == 1:
        return found[0]
    if found:
        raise LabError(f"--by {wanted} could be {' or '.join(found)}. Give the whole key.")
    remedy = suggestion(wanted, swept) if swept else "List several values for it in the recipe, or add a run."
    raise LabError(f"--by {wanted}: these runs do not differ in that key. {remedy}")


def _unfinished(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        scored = {entry.contender for entry in run.entries()}
        if waiting := [contender.label for contender in run.trainings() if contender not in scored]:
            yield f"{run.path} is unfinished. Not scored yet, and left out: {', '.join(waiting)}."
        elif not scored:
            yield f"{run.path} holds no scores yet, and is left out."


def _cautions(analysis: Analysis) -> Iterator[str]:
    for block in analysis.blocks:
        yield from (f"{task_name(block.first)}: {text}" for text in block_cautions(block))
    yield from calibration_table.named_cautions(analysis.rows)
    yield from study_cautions(analysis.blocks)
