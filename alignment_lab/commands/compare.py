"""`alignment-lab compare`: each model against its baseline, from stored predictions."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from alignment_lab.calibration.stored import read_results
from alignment_lab.errors import LabError, suggestion
from alignment_lab.eval.compare import Analysis, analyse
from alignment_lab.eval.results import Result
from alignment_lab.report.comparison import Comparison
from alignment_lab.runs.run import Run


def compare(
    runs: str | Path | Sequence[str | Path],
    *,
    by: str | None = None,
    baseline: str | None = None,
    force: bool = False,
) -> Comparison:
    """Compare what these run directories hold so far. No model is loaded, and nothing is written.

    Each model is set against the one it came from or, if `baseline` names one, against that.
    `by` lays a sweep out along one key. `force` pairs scores whose prompts or precision differ.
    """
    paths = [runs] if isinstance(runs, str) or not isinstance(runs, Iterable) else list(runs)
    if not all(isinstance(path, str | Path) for path in paths):
        raise LabError("compare takes the paths of run directories. For a command's results, pass `.out`.")
    opened = {run.path.resolve(): run for run in map(Run, paths)}.values()
    held = {run: read_results(run) for run in opened}
    if not any(held.values()):
        named = ", ".join(map(str, paths)) or "no run directory"
        raise LabError(
            f"Nothing has been scored in {named}. Give the --out of study, eval, audit or calibrate."
        )
    analysis = analyse(
        [each for results in held.values() for each in results], baseline=baseline, force=force
    )
    unfinished = [text for run, results in held.items() for text in _unfinished(run, results)]
    return Comparison(analysis, _swept_key(by, analysis) if by else None, unfinished)


def _swept_key(wanted: str, analysis: Analysis) -> str:
    """Return the whole key that `wanted` stands for. Its last parts will do, if only one key ends so."""
    swept = {key for group in analysis.groups for key in group.model.keys}
    found = [wanted] if wanted in swept else sorted(key for key in swept if key.endswith(f".{wanted}"))
    if len(found) == 1:
        return found[0]
    if found:
        raise LabError(f"--by {wanted} could be {' or '.join(found)}. Give the whole key.")
    remedy = suggestion(wanted, swept) if swept else "List several values for it in the recipe, or add a run."
    raise LabError(f"--by {wanted}: these runs do not differ in that key. {remedy}")


def _unfinished(run: Run, results: Sequence[Result]) -> Iterator[str]:
    scored = {result.model.id for result in results}
    if waiting := [name for name in run.trainings() if name not in scored]:
        yield f"{run.path} is unfinished. Not scored yet, and left out: {', '.join(waiting)}."
    elif not scored:
        yield f"{run.path} holds no scores yet, and is left out."
