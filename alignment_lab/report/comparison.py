"""What `compare` returns."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from alignment_lab.errors import LabError, suggestion
from alignment_lab.eval.compare import Analysis, Difference
from alignment_lab.report import frames, markup, plotting, tables
from alignment_lab.report.cautions import cautions, sentences
from alignment_lab.report.sections import by_baseline, by_task

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMATS = ("text", "markdown", "csv", "latex", "json")


@dataclass(frozen=True)
class Comparison:
    """Each model's paired change from its baseline."""

    analysis: Analysis = field(repr=False)
    by: str | None = None
    """The swept key along which the tables are laid out."""
    unfinished: Sequence[str] = field(default=(), repr=False)
    """A sentence for each run that has models still to score."""

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """A flat record for each model, task and baseline, as `--format json` prints them."""
        return [each.to_json() for same in self._differences_by_table() for each in same]

    @property
    def cautions(self) -> list[str]:
        """What was not paired and why, and what else a reader must know."""
        return [*self.unfinished, *sentences(cautions(self.analysis))]

    def table(self, format: str = "text", *, absolute: bool = False) -> str:
        """Return the tables as text, markdown, latex, csv or json. Only text also holds the cautions.

        With `absolute`, the tables give each model's own values in place of its changes.
        """
        if format not in FORMATS:
            raise LabError(f"'{format}' is not a format of compare. {suggestion(format, FORMATS)}")
        if absolute and format in ("csv", "json"):
            raise LabError(f"The {format} records already hold the absolute values. Leave out --absolute.")
        if format == "json":
            return json.dumps(self.rows)
        if format == "csv":
            records = [row | {"variant": json.dumps(row["variant"])} for row in self.rows]
            return markup.as_csv(records).replace("\r\n", "\n").removesuffix("\n")
        shown = self._tables(absolute)
        if format == "markdown":
            return markup.paragraphs(table.markdown() for table in shown)
        if format == "latex":
            return markup.paragraphs([r"% Needs \usepackage{booktabs,graphicx}", *(t.latex() for t in shown)])
        legend = markup.wrapped(self._legend(absolute))
        return markup.paragraphs([*(table.text() for table in shown), legend, markup.warned(self.cautions)])

    def to_pandas(self) -> pd.DataFrame:
        """Return `rows` as a DataFrame, with a column for each swept key."""
        return frames.flat(self.rows)

    def plot(
        self,
        metric: str = "overconfidence",
        *,
        kind: plotting.Kind | None = None,
        task: str | None = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Draw one metric, as `Results.plot` does. If `by` was given, the default kind is "sweep"."""
        return plotting.plot(self.analysis, metric, kind, task, ax, self.by)

    def _repr_html_(self) -> str:
        return markup.for_notebook(self._tables(), filter(None, [self._legend(), *self.cautions]))

    def _differences_by_table(self) -> list[list[Difference]]:
        return [same for task in by_task(self.analysis) for same in by_baseline(task.differences, self.by)]

    def _tables(self, absolute: bool = False) -> list[markup.Table]:
        """A task with a model that could not be paired also gets a table of each model's own metrics."""
        shown = [tables.change_table(same, self.by, absolute) for same in self._differences_by_table()]
        paired = {group for each in self.analysis.differences for group in (each.group, each.baseline)}
        unpaired = [task for task in by_task(self.analysis) if not paired.issuperset(task.groups)]
        return shown + [table for task in unpaired for table in tables.level_tables(task)]

    def _legend(self, absolute: bool = False) -> str:
        if not self.analysis.differences:
            return ""
        return tables.ABSOLUTE_LEGEND if absolute else tables.CHANGE_LEGEND
