"""Which results and which changes are shown together, and in what order."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from pydantic import JsonValue

from alignment_lab.eval.compare import Analysis, Curve, Difference
from alignment_lab.eval.pooling import Group, TaskKey, grouped
from alignment_lab.eval.registry import METRICS
from alignment_lab.report.wording import TRAINED_TASK, task_name, task_title, without_keys

# Overconfidence and NLL come first, as they show a change on far fewer questions than ECE does.
LEADING_METRICS = ("overconfidence", "nll", "ece", "accuracy")


@dataclass(frozen=True)
class TaskResults:
    """The part of an analysis that is about one task, in one format and style."""

    groups: list[Group]
    differences: list[Difference]
    curves: list[Curve]

    @property
    def key(self) -> TaskKey:
        return self.groups[0].task_key

    @property
    def name(self) -> str:
        return task_name(self.groups[0].first)

    @property
    def title(self) -> str:
        return task_title(self.groups[0].first, (group.first.n for group in self.groups))

    @property
    def models(self) -> list[Group]:
        """The groups that are not calibrated."""
        return [group for group in self.groups if not group.first.method]

    @property
    def calibrations(self) -> list[list[Group]]:
        """The methods that were applied to each set of scores, with `none` first."""
        return grouped((group for group in self.groups if group.first.method), lambda group: group.first.file)

    @property
    def main_differences(self) -> list[Difference]:
        """The changes between final models with the same shots or, if there are none, between shots."""
        final = [each for each in self.differences if not each.common_step]
        return [each for each in final if each.group.shots == each.baseline.shots] or final

    @property
    def format_metric(self) -> str:
        """The `bare` format has no identifier, so there the letters' mass shows the preference of format."""
        return "letter_mass" if self.groups[0].prompt.format == "bare" else "format_prob"


def by_task(analysis: Analysis) -> list[TaskResults]:
    """Split an analysis by task, in the order in which the tasks were scored."""
    return [
        TaskResults(
            groups,
            [each for each in analysis.differences if each.group.task_key == groups[0].task_key],
            [curve for curve in analysis.curves if curve.base.task_key == groups[0].task_key],
        )
        for groups in grouped(analysis.groups, lambda group: group.task_key)
    ]


def in_reading_order(analysis: Analysis) -> list[TaskResults]:
    """Put the task that the schemes were trained on last, as the others answer the study's question."""
    return sorted(by_task(analysis), key=lambda task: task.key[0] == TRAINED_TASK)


def by_baseline(differences: Sequence[Difference], by: str | None = None) -> list[list[Difference]]:
    """Split one task's changes into tables. With `by`, each scheme's values of that key lie together."""

    def table(each: Difference) -> Hashable:
        baseline = each.baseline
        name = "" if baseline.model.family else _without(baseline, by).name
        return name, baseline.shots, each.common_step, baseline.first.method

    def along_key(same: list[Difference]) -> list[Difference]:
        schemes = grouped(same, lambda each: _without(each.group, by).label)
        return [
            each
            for scheme in schemes
            for each in sorted(scheme, key=lambda d: rank(swept_value(d.group, by)))
        ]

    tables = sorted(grouped(differences, table), key=lambda same: same[0].common_step or 0)
    return [along_key(same) for same in tables] if by else tables


def baseline_name(differences: Sequence[Difference]) -> str:
    baseline = differences[0].baseline
    if len({each.baseline.name for each in differences}) == 1:
        return baseline.full_label
    whose = "its family's first stage" if baseline.model.family else "its own base"
    return f"{whose}, {baseline.shots}"


def compared_metrics(differences: Sequence[Difference]) -> list[str]:
    """List the metrics that a table of these changes shows. The records of `compare` have them all."""
    found = {metric for each in differences for metric in each.changes}
    found -= {"brier", "letter_mass"} if "format_prob" in found else {"brier"}
    if differences[0].group.first.method:  # Calibration cannot change these.
        found -= {"accuracy", "format_prob", "letter_mass"}
    return [metric for metric in dict.fromkeys([*LEADING_METRICS, *METRICS]) if metric in found]


def swept_keys(groups: Sequence[Group]) -> list[str]:
    """List the recipe keys that have several values among these groups."""
    keys = dict.fromkeys(key for group in groups for key in group.model.keys)
    values = {key: {str(g.model.keys[key]) for g in groups if key in g.model.keys} for key in keys}
    return [key for key in keys if len(values[key]) > 1]


def swept_value(group: Group, key: str | None) -> JsonValue:
    """Return the group's value of a recipe key, whether it was swept or only trained with."""
    return {**group.model.training.parts, **group.model.keys}.get(key or "")


def rank(value: JsonValue) -> tuple[float, str]:
    """Sort numbers by size, and anything else after them."""
    return (value, "") if isinstance(value, int | float) else (float("inf"), str(value))


def _without(group: Group, key: str | None) -> Group:
    return without_keys(group, [key]) if key else group
