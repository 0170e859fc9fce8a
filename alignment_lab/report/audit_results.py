"""What an audit returns, and the files that show it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd
from markupsafe import Markup

from alignment_lab.audits.record import AuditRecord
from alignment_lab.audits.shifts import History, histories
from alignment_lab.errors import LabError
from alignment_lab.eval.compare import analyse
from alignment_lab.eval.results import Result
from alignment_lab.models.parts import Part
from alignment_lab.report import frames, gallery, markup
from alignment_lab.report.audit_advice import Advice, advice
from alignment_lab.report.audit_charts import audit_charts
from alignment_lab.report.audit_tables import LEGEND, audit_tables, title
from alignment_lab.report.audit_verdict import verdict
from alignment_lab.report.cautions import cautions, sentences
from alignment_lab.report.charts import Chart, charts_of
from alignment_lab.report.checks import check_legends
from alignment_lab.report.comparison import Comparison
from alignment_lab.report.page import AuditOpening, AuditPart, html_page
from alignment_lab.report.results import Results
from alignment_lab.report.wording import signed
from alignment_lab.runs import layout
from alignment_lab.runs.run import Run
from alignment_lab.storage import write_json, write_text


@dataclass(frozen=True)
class Audit(Results):
    """What a fine-tune did to calibration: the verdict, a row for each checkpoint, and what to run next."""

    histories: Sequence[History] = field(repr=False)
    record: AuditRecord = field(repr=False)

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """A row for the start, each checkpoint and each part put back, as `--json` prints them."""
        return [row for history in self.histories for row in history.to_json()]

    @cached_property
    def verdicts(self) -> dict[str, list[str]]:
        """The answers in a few paragraphs, under the title of each task and prompt."""
        return {title(history): verdict(history) for history in self.histories}

    @cached_property
    def next_steps(self) -> list[Advice]:
        """What to do next, each with its `reason` and most with a `command`."""
        return advice(self.histories, self.record)

    @property
    def cautions(self) -> list[str]:
        """What was passed over or assumed, and what else a reader must know."""
        return [*self.record.notes, *sentences(cautions(self.analysis))]

    @property
    def failures(self) -> list[str]:
        """A sentence for each task on which the whole interval of the rise lies above `fail_above`."""
        limit = self.record.fail_above
        return [
            f"{title(history)}: confidence minus accuracy changed by at least "
            f"{signed(history.final.changes['overconfidence'].low or 0.0)}, which is above {limit:g}."
            for history in self.histories
            if limit is not None and history.rises_above(limit)
        ]

    @property
    def failed(self) -> bool:
        """Whether the rise in overconfidence is shown to exceed `fail_above`."""
        return bool(self.failures)

    def table(self) -> str:
        """Return the text that the command prints: the verdict, the tables, and what to run next."""
        parts = []
        for history in self.histories:
            parts.append(markup.wrapped(f"{history.final.result.model.label} on {title(history)}"))
            parts += map(markup.wrapped, self.verdicts[title(history)])
            parts += [table.text() for table in audit_tables(history)]
        # A command is not wrapped, so that it can be pasted.
        steps = (f"{markup.wrapped(each.reason)}\n  {each.command}".rstrip() for each in self.next_steps)
        return markup.paragraphs(
            [*parts, *map(markup.wrapped, self._legends), markup.warned(self.cautions), *steps]
        )

    @property
    def _legends(self) -> list[str]:
        return [LEGEND, *check_legends(self.analysis.groups)]

    def to_pandas(self) -> pd.DataFrame:
        """Return `rows` as a flat DataFrame, in which `reverted` names the part that was put back."""
        parts = (str(Part.from_json(row["reverted"])) if "reverted" in row else None for row in self.rows)
        return frames.flat(self.rows).assign(reverted=list(parts))

    def _repr_html_(self) -> str:
        said = [paragraph for paragraphs in self.verdicts.values() for paragraph in paragraphs]
        tables = [
            replace(table, title=f"{title(history)}\n{table.title}")
            for history in self.histories
            for table in audit_tables(history)
        ]
        steps = [
            Markup("{}<br><code>{}</code>").format(each.reason, each.command) for each in self.next_steps
        ]
        return markup.for_notebook([], said) + markup.for_notebook(
            tables, [*self._legends, *self.cautions, *steps]
        )


def publish_audit(results: Sequence[Result], run: Run, *, pdf: bool = False) -> Audit:
    """Write results.json, changes.json, the figures and report.html. The caller holds the run's lock."""
    if not (found := histories(results)):
        raise LabError(f"No checkpoint has been scored in {run.path} yet. Run the audit again to finish it.")
    record = AuditRecord.load(run)
    analysis = analyse([step.result for history in found for step in history.steps])
    # The general part of the page is about accuracy and calibration, which need answers.
    labelled = [step.result for history in found if history.labelled for step in history.steps]
    general = analysis if len(labelled) == len(analysis.results) else analyse(labelled)
    own = [list(audit_charts(history, record)) for history in found]
    further = [chart for chart in charts_of(general) if not chart.name.endswith("-training")]
    drawn = iter(gallery.update(run, [*(chart for charts in own for chart in charts), *further], pdf))
    own = [[next(drawn) for _ in charts] for charts in own]

    figures = [run.path / layout.FIGURES / f"{chart.name}.png" for charts in own for chart in charts]
    audit = Audit(analysis, run.path, figures, run.path / layout.REPORT, found, record)
    write_json(run.path / layout.RESULTS, audit.rows)
    write_json(run.path / layout.CHANGES, Comparison(analysis).rows)
    write_text(audit.report, html_page(general, list(drawn), run, _opening(audit, own)))
    return audit


def _opening(audit: Audit, charts: Sequence[Sequence[Chart]]) -> AuditOpening:
    parts = [
        AuditPart(title(history), audit.verdicts[title(history)], audit_tables(history), its_charts)
        for history, its_charts in zip(audit.histories, charts, strict=True)
    ]
    question = f"Did {audit.histories[0].final.result.model.label} break calibration?"
    cautions = [*audit.failures, *audit.cautions]
    return AuditOpening(question, audit.analysis, parts, LEGEND, cautions, audit.next_steps)
