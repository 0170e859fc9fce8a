"""An audit's tables: the change at each step, and what putting back each part removes."""

from collections.abc import Sequence

import pandas as pd

from alignment_lab.audits.shifts import History, Removal, Shift
from alignment_lab.eval.pooling import Group
from alignment_lab.report.audit_verdict import shown_metrics
from alignment_lab.report.checks import check_tables
from alignment_lab.report.markup import Table
from alignment_lab.report.wording import metric_title, number, signed, task_title

LEGEND = (
    "Step 0 gives the starting model's own values. Each later row gives the change from it on the same n "
    "questions, and * marks a 95% interval that excludes zero. Drift is the KL divergence from the start's "
    "probabilities over the letters, in nats. T is the temperature that brings them closest to the start's."
)


def title(history: History) -> str:
    """Return a title such as `mmlu: 240 questions, paren, plain, 5-shot`."""
    result, prompt = history.final.result, history.final.result.prompt
    parts = [task_title(result, [history.final.n])]
    parts += [f"{prompt.shots}-shot"] if prompt.shots else []
    parts += ["borrowed"] if prompt.shots and prompt.demonstrations != "own" else []
    parts += [f"draw {prompt.draw}"] if prompt.draw else []
    return ", ".join(parts)


def audit_tables(history: History) -> list[Table]:
    parts = [_part_table(history.removals)] if history.removals else []
    checks = check_tables([Group([history.final.start]), Group([history.final.result])])
    return [_step_table(history), *parts, *checks]


def _step_table(history: History) -> Table:
    start, *checkpoints = history.steps
    metrics = shown_metrics(history)
    rows = [{metric_title(metric): number(start.changes[metric].before) for metric in metrics}]
    rows += [{metric_title(metric): _change_cell(each, metric) for metric in metrics} for each in checkpoints]
    cells = pd.DataFrame(
        {"n": f"{each.n:,}"} | row | _drift_cells(each) for each, row in zip(history.steps, rows, strict=True)
    )
    cells.index = pd.Index(
        ["final" if each.step is None else str(each.step) for each in history.steps], name="step"
    )
    return Table("Change from the starting model", cells)


def _part_table(removals: Sequence[Removal]) -> Table:
    whole = removals[0].whole
    rows = [{"put back": "nothing", "n": f"{whole.n:,}", "share removed": "", **_drift_cells(whole)}]
    for removal in removals:
        shift, share = removal.reverted, removal.share
        cell = "-" if share is None else f"{share.value:z.0%}"
        cell += f"\n[{share.low:z.0%}, {share.high:z.0%}]" if share and share.low is not None else ""
        names = {"put back": str(shift.result.model.reverted), "n": f"{shift.n:,}"}
        rows.append(names | {"share removed": cell} | _drift_cells(shift))
    heading = "Drift with one part of the starting model put back"
    return Table(heading, pd.DataFrame(rows).set_index("put back"))


def _change_cell(shift: Shift, metric: str) -> str:
    change = shift.changes[metric]
    value = signed(change.value) + "*" * abs(change.direction)
    if change.low is None or change.high is None:
        return value
    return f"{value}\n[{signed(change.low)}, {signed(change.high)}]"


def _drift_cells(shift: Shift) -> dict[str, str]:
    return {
        "drift": number(shift.drift),
        "T": number(shift.fit.temperature, 2),
        "drift after T": number(shift.drift_after_temperature),
    }
