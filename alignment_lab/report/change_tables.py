"""Paired differences laid out as tables: one for each task and baseline."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from textwrap import fill
from typing import Any

from alignment_lab.eval.paired import Change
from alignment_lab.report.differences import Difference
from alignment_lab.report.layout import HEADINGS, TITLES, Line, grouped, task_key, task_title
from alignment_lab.report.markup import WIDTH, Table, aligned, warned

LEGEND = (
    "Each figure is a change from the baseline on the same questions, with its paired 95% interval over "
    "questions and over any seeds and draws of demonstrations. * marks an interval that excludes zero. "
    "Answer drift is the mean KL from the baseline's letter distribution, in nats."
)


@dataclass(frozen=True)
class Section:
    differences: list[Difference]
    by: str | None = None

    @property
    def first(self) -> Difference:
        return self.differences[0]

    @property
    def task(self) -> str:
        return task_title(self.first.line.first, [each.n for each in self.differences])

    @property
    def against(self) -> str:
        baseline = self.first.baseline
        if len({each.baseline.name for each in self.differences}) == 1:
            return baseline.full_label
        whose = "its family's first stage" if "family" in baseline.first else "its own base"
        return f"{whose}, {baseline.setting}"

    @property
    def subtitle(self) -> str:
        step = self.first.common_step
        return f"Change from {self.against}" + (f", all at the common step {step}" if step else "")

    @property
    def metrics(self) -> list[str]:
        found = {metric for each in self.differences for metric in each.changes}
        of_format = "format_prob" if "format_prob" in found else "letter_mass"
        shown = ("accuracy", "confidence", "overconfidence", "ece", of_format, "drift")
        return [each for each in shown if each in found]

    @property
    def notes(self) -> list[str]:
        provisional = [each.line.label for each in self.differences if each.provisional]
        if not provisional:
            return []
        if "method" in self.first.line.first:
            return ["Provisional: each fitted method is shown for its first draw of examples."]
        trained = [each for each in self.differences if each.line.count("seed")]
        names = "every scheme" if len(provisional) == len(trained) else ", ".join(provisional)
        return [f"Provisional: {names} has one seed, so its intervals cover the questions alone."]

    def table(self) -> Table:
        trained = ["step", "seeds"] if any(each.line.first["step"] for each in self.differences) else []
        rows = [
            self._names(each)
            + ([each.line.steps, str(each.line.count("seed") or "")] if trained else [])
            + [" ".join(_cell(each.changes.get(metric), metric)).strip() for metric in self.metrics]
            for each in self.differences
        ]
        headings = ["", *filter(None, [self.by]), *trained, *(TITLES[each] for each in self.metrics)]
        return Table(f"{self.task}. {self.subtitle}", headings, rows, self.notes)

    def text(self) -> str:
        title = [fill(self.task, WIDTH), fill(self.subtitle + (f", by {self.by}" if self.by else ""), WIDTH)]
        metrics = [each for each in self.metrics if each != "overconfidence"]  # five fill the width
        grid = [["", *(HEADINGS.get(metric, metric) + " " for metric in metrics)], *self._text_rows(metrics)]
        return "\n".join([*title, *aligned(grid, gap=1), *warned(self.notes)])

    def _text_rows(self, metrics: Sequence[str]) -> Iterator[list[str]]:
        blank = [""] * len(metrics)
        for same in grouped(self.differences, lambda each: self._names(each)[0]):
            if self.by:
                yield [self._names(same[0])[0], *blank]
            for each in same:
                cells = [_cell(each.changes.get(metric), metric) for metric in metrics]
                values = [value if value.endswith("*") else value + " " for value, _ in cells]
                yield [" " * bool(self.by) + self._names(each)[-1], *values]
                step = f"  step {each.line.steps}" if each.line.first["step"] else ""
                yield [
                    step,
                    *(re.sub(r" |\b0(?=\.)", "", ends) for _, ends in cells),
                ]
                if each.line.repeats:
                    yield [f"  {each.line.repeats}", *blank]

    def _names(self, difference: Difference) -> list[str]:
        if not self.by:
            return [difference.line.label]
        value = value_of(difference, self.by)
        return [_without(difference.line, self.by).label, "-" if value is None else str(value)]


def sections(differences: Sequence[Difference], by: str | None = None) -> list[Section]:
    """With `by`, each scheme's values of that key lie together, in order."""

    def key(each: Difference) -> tuple[Any, ...]:
        base = each.baseline
        name = "" if "family" in base.first else _without(base, by).name
        return task_key(base.first), name, base.setting, each.common_step, base.first.get("method")

    found = []
    for task in grouped(differences, lambda each: task_key(each.baseline.first)):
        for same in sorted(grouped(task, key), key=lambda same: same[0].common_step or 0):
            if by:
                schemes = grouped(same, lambda each: _without(each.line, by).label)
                same = [each for one in schemes for each in sorted(one, key=lambda d: _rank(value_of(d, by)))]
            found.append(Section(same, by))
    return found


def value_of(difference: Difference, key: str) -> Any:
    row = difference.line.first
    return row["variant"].get(key, row.get("keys", {}).get(key))


def signed(value: float) -> str:
    return f"{round(value, 6) + 0.0:+.3f}"  # A small fall keeps its minus, and rounding error gets none.


def _rank(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (float("inf"), str(value))


def _without(line: Line, key: str | None) -> Line:
    variant = {name: value for name, value in line.first["variant"].items() if name != key}
    return replace(line, rows=[line.first | {"variant": variant}])


def _cell(change: Change | None, metric: str) -> tuple[str, str]:
    """The value and its interval. Drift is never negative, so it gets neither a sign nor a star."""
    if change is None:
        return "-", ""
    shown = "{:.3f}".format if metric == "drift" else signed
    star = "*" if change.direction and metric != "drift" else ""
    if change.low is None or change.high is None:
        return shown(change.value), ""
    return shown(change.value) + star, f"[{shown(change.low)}, {shown(change.high)}]"
