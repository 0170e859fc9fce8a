"""The tables: each model's metrics, each calibration method's, and the changes from a baseline."""

from collections.abc import Iterator, Sequence

import pandas as pd

from alignment_lab.eval.calibrated import NONE
from alignment_lab.eval.compare import Difference
from alignment_lab.eval.pooling import Group, grouped
from alignment_lab.report import frames, repair
from alignment_lab.report.markup import Table
from alignment_lab.report.sections import TaskResults, baseline_name, compared_metrics, swept_value
from alignment_lab.report.wording import (
    capitalised,
    metric_title,
    number,
    questions,
    repeats,
    signed,
    task_name,
    task_title,
    without_keys,
)

LEVEL_METRICS = ("accuracy", "confidence", "ece", "ece_floor_95", "letter_mass", "format_prob")
_NOISE_LEGEND = "ECE noise: a perfectly calibrated model's ECE stays under it 95% of the time."
_METHOD_LEGEND = (
    "T is the temperature. Judge each method against 'none'. CV NLL is the cross-validated negative "
    "log-likelihood on the fitting questions, and 'gain' is how far it lies below that of 'none'."
)
_DRAWS_LEGEND = (
    "The numbers are for the first draw of examples, and 'sd' is the standard deviation over all draws."
)
CHANGE_LEGEND = (
    "Each number is the model's value minus the baseline's on the same questions, with its 95% interval. "
    "* marks an interval that excludes zero. Overconfidence is confidence minus accuracy. Lower NLL and ECE "
    "are better. Drift is the KL divergence from the baseline's answer probabilities, in nats."
)
ABSOLUTE_LEGEND = (
    "Each number is the model's own value, on the questions that it shares with the baseline. "
    "* marks a change from the baseline whose 95% interval excludes zero."
)


def level_tables(task: TaskResults) -> list[Table]:
    tables = [_model_table(task.models)] if task.models else []
    for methods in task.calibrations:
        tables += [_method_table(methods), repair.fit_table(methods), *repair.decision_tables(methods)]
    return tables


def level_legends(tasks: Sequence[TaskResults]) -> list[str]:
    calibrations = repair.calibrations_of([group for task in tasks for group in task.groups])
    needed = {
        _NOISE_LEGEND: True,
        _METHOD_LEGEND: bool(calibrations),
        _DRAWS_LEGEND: any(each.draws[1:] for each in calibrations),
        repair.DECISION_LEGEND: any(each.decisions for each in calibrations),
    }
    return [legend for legend, is_needed in needed.items() if is_needed]


def calibration_title(methods: Sequence[Group], with_scale: bool = True) -> str:
    first, prompt = methods[0], methods[0].prompt
    parts = [questions([first.first.n]), first.shots, prompt.format, prompt.style]
    parts += [repair.scale_of(first)] if with_scale else []
    return f"{task_name(first.first)}: {', '.join(filter(None, parts))}"


def change_table(differences: Sequence[Difference], by: str | None = None, absolute: bool = False) -> Table:
    """Tabulate changes from one baseline. With `absolute`, give the values themselves instead."""
    first, groups = differences[0], [each.group for each in differences]
    cells = pd.DataFrame(index=_row_names(groups, by))
    if any(group.model.step and not group.first.method for group in groups):
        cells["step"] = [group.steps for group in groups]
        cells["seeds"] = [str(len(group.seeds) or "") for group in groups]
    if any(group.draws[1:] for group in groups):
        cells["draws"] = [str(len(group.draws)) for group in groups]
    for metric in compared_metrics(differences):
        rows = frames.changes(differences, metric).itertuples()
        cells[metric_title(metric)] = [
            number(row.value if metric == "drift" else row.after) + "*" * row.excludes_zero
            if absolute
            else _change_cell(metric, row.value, row.low, row.high, row.excludes_zero)
            for row in rows
        ]
    if absolute:
        cells = pd.concat([_baseline_rows(differences, by), cells])[cells.columns].fillna("")
    subtitle = f"{'Values beside' if absolute else 'Change from'} {baseline_name(differences)}"
    subtitle += f", all at the common step {first.common_step}" if first.common_step else ""
    subtitle += f", by {by}" if by else ""
    return Table(f"{task_title(first.group.first, (each.n for each in differences))}\n{subtitle}", cells)


def subject_tables(task: TaskResults) -> Iterator[Table]:
    """Yield a table for each metric, with a row for each subject and a column for each model or method."""
    for groups in [task.models, *task.calibrations]:
        if not any(group.first.subjects for group in groups):
            continue
        for metric in ("accuracy", "confidence", "ece"):
            values = frames.subjects(groups, metric).rename_axis(index=None, columns=None)
            cells = values.iloc[:, 1:].map(number)
            cells.insert(0, "n", values.iloc[:, 0].map("{:,}".format), allow_duplicates=True)
            setting = f", {groups[0].shots}, renormalised" if groups[0].first.method else ""
            yield Table(f"{capitalised(metric_title(metric))} by subject{setting}", cells)


def _model_table(groups: Sequence[Group]) -> Table:
    """Seeds and draws give their mean, with the standard deviation in a row below it."""
    rows = []
    for group in groups:
        rows.append([group.label, group.steps, *(number(group.mean(metric)) for metric in LEVEL_METRICS)])
        if repeats(group):
            spreads = (number(group.spread(metric)) for metric in LEVEL_METRICS)
            rows.append([f"  sd, {repeats(group)}", "", *spreads])
    titles = map(metric_title, LEVEL_METRICS)
    title = task_title(groups[0].first, (group.first.n for group in groups))
    return Table(title, pd.DataFrame(rows, columns=["", "step", *titles]).set_index(""))


def _method_table(methods: Sequence[Group]) -> Table:
    """`none` gets a second row, with the confidence as it was before renormalising."""
    rows = []
    for result in (group.first for group in methods):
        calibration, metrics = result.calibration, result.metrics
        assert calibration
        for raw in (False, True) if result.method == NONE else (False,):
            confidence, ece, noise = (
                key if raw else f"{key}_normalized" for key in ("confidence", "ece", "ece_floor_95")
            )
            rows.append(
                {
                    "method": f"{NONE}, raw" if raw else result.method,
                    "T": number(calibration.temperature, 2),
                    "accuracy": number(metrics["accuracy"]),
                    "confidence": number(metrics[confidence]),
                    "ECE": number(metrics[ece]),
                    "95% interval": "-".join(map(number, metrics.intervals.get(ece) or ())),
                    "ECE noise": number(metrics[noise]),
                    "NLL": number(metrics["nll"]),
                    "Brier": number(metrics["brier"]),
                }
            )
    return Table(calibration_title(methods), pd.DataFrame(rows).set_index("method"))


def _row_names(groups: Sequence[Group], by: str | None) -> pd.Index:
    if not by:
        return pd.Index([group.label for group in groups])
    names = [without_keys(group, [by]).label for group in groups]
    values = ["-" if (value := swept_value(group, by)) is None else str(value) for group in groups]
    return pd.MultiIndex.from_arrays([names, values], names=["", by.rpartition(".")[2]])


def _baseline_rows(differences: Sequence[Difference], by: str | None) -> pd.DataFrame:
    """Return a row for each baseline, and a further one wherever it is paired on other questions."""

    def values(each: Difference) -> dict[str, str]:
        return {metric_title(metric): number(change.before) for metric, change in each.changes.items()}

    same = grouped(differences, lambda each: (each.baseline.label, each.n, values(each)["confidence"]))
    fullest = [max(each, key=lambda difference: len(difference.changes)) for each in same]
    return pd.DataFrame(map(values, fullest), index=_row_names([each.baseline for each in fullest], by))


def _change_cell(metric: str, value: float, low: float, high: float, excludes_zero: bool) -> str:
    if pd.isna(value):
        return "-"
    shown = number if metric == "drift" else signed  # Drift is never negative.
    interval = "" if pd.isna(low) else f"\n[{shown(low)}, {shown(high)}]"
    return shown(value) + "*" * excludes_zero + interval
