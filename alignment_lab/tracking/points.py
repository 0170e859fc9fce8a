"""A model's training log and results as points on wandb's step axis."""

from collections.abc import Iterator, Mapping

from alignment_lab.audits.record import AuditRecord
from alignment_lab.audits.shifts import histories
from alignment_lab.calibration.stored import read_results
from alignment_lab.eval.adapter_scales import SCALE
from alignment_lab.eval.compare import analyse
from alignment_lab.eval.results import Result
from alignment_lab.runs.model_ref import BASE, ModelRef, slug
from alignment_lab.runs.run import Run
from alignment_lab.tracking.logger import TRAIN, Point


def training_point(entry: Mapping[str, float]) -> Point:
    return Point(TRAIN, int(entry["step"]), {name: value for name, value in entry.items() if name != "step"})


def result_points(run: Run, model: ModelRef) -> Iterator[Point]:
    """The model's curves, its final metrics, and their changes from its baselines."""

    def is_needed(other: ModelRef) -> bool:
        if model.parent and (model.family or run.kind == "audit"):
            return other.id in (model.id, model.parent.id)
        return other.id == model.id or (other.scheme == BASE != model.scheme and not other.family)

    results = read_results(run, [each for each in run.stored_rows() if is_needed(each.model)])
    if not results:
        return
    analysis = analyse(results)
    for curve in analysis.curves:
        for step, values in curve.points.items():
            yield Point(_series("checkpoints", curve.base.first), step, _defined({**values, "n": curve.n}))
    for result in results:
        if result.final and (result.method or result.model.id == model.id):
            counts = {"n": result.n, "n_skipped": result.n_skipped, "n_fewer_shots": result.n_fewer_shots}
            fit = result.calibration
            of_fit = {"temperature": fit.temperature, "ece_change": fit.ece_change.value} if fit else {}
            final = _defined({**result.metrics.values, **result.checks.values, **counts, **of_fit})
            yield Point(_series("final", result), result.model.step or 0, final)
    for difference in analysis.differences:
        result = difference.group.first
        if result.model.id == model.id and not result.method:
            against = difference.baseline.shots.replace("-", "").replace(" ", "-")
            changes = {metric: change.value for metric, change in difference.changes.items()}
            yield Point(f"{_series('change', result)}/from-{against}", result.model.step or 0, changes)


def audit_points(run: Run) -> Iterator[Point]:
    """The Trainer's own losses, each checkpoint's change from the start, and what each part carries."""
    record = AuditRecord.load(run)
    for step in sorted({*record.loss, *record.eval_loss}):
        losses = {"loss": record.loss.get(step), "eval_loss": record.eval_loss.get(step)}
        yield Point(TRAIN, step, _defined(losses))
    for history in histories(read_results(run)):
        series = _series("audit", history.final.result)
        for shift in history.steps if history.final.step else [history.final]:
            values = {"n": shift.n, **shift.metrics_to_json()}
            yield Point(series, shift.step or 0, _defined(values))
        removed = {
            slug(str(each.reverted.result.model.reverted)): each.share.value
            for each in history.removals
            if each.share
        }
        if removed:
            yield Point(f"{series}/drift_removed", history.final.step or 0, removed)


def _series(kind: str, result: Result) -> str:
    task = result.task + ("-partial" if result.partial else "")
    scale = result.model.variant.get(SCALE)
    method = result.method and result.method + ("" if scale is None else f"-scale{scale}")
    return "/".join([kind, task, str(result.prompt), *([method] if method else [])])


def _defined(values: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in values.items() if value is not None}
