"""What `compare` returns, and its formats."""

import json
from dataclasses import dataclass, field
from textwrap import fill

from alignment_lab.errors import LabError, suggestion
from alignment_lab.eval.summary import Row
from alignment_lab.report import markup
from alignment_lab.report.change_tables import LEGEND, Section
from alignment_lab.report.records import as_csv

FORMATS = ("text", "markdown", "csv", "latex", "json")


@dataclass(frozen=True)
class Comparison:
    sections: list[Section] = field(repr=False)
    cautions: list[str]
    """What was not paired and why, and what else a reader must know."""
    unpaired: list[markup.Table] = field(default_factory=list, repr=False)
    """The figures themselves, for each task with a line that has no difference to show."""

    @property
    def rows(self) -> list[Row]:
        """One flat record for each scheme, task and baseline, as `--format json` prints them."""
        return [each.record() for section in self.sections for each in section.differences]

    def table(self, format: str = "text") -> str:
        """CSV and JSON hold the rows alone. The other formats also hold the cautions."""
        match format:
            case "json":
                return json.dumps(self.rows)
            case "csv":
                flat = [row | {"variant": json.dumps(row["variant"])} for row in self.rows]
                return as_csv(flat).replace("\r\n", "\n").removesuffix("\n") if flat else ""
            case "markdown":
                tables = map(markup.markdown, self._tables())
                return "\n\n".join([*tables, *map(markup.markdown_text, self._closing())])
            case "latex":
                preamble = r"% Needs \usepackage{booktabs,graphicx}"
                tables = map(markup.latex, self._tables())
                return "\n\n".join([preamble, *tables, *map(markup.latex_text, self._closing())])
            case "text":
                parts = [*(section.text() for section in self.sections), *map(markup.text, self.unpaired)]
                parts += [fill(LEGEND, markup.WIDTH)] if self.sections else []
                return "\n\n".join(filter(None, [*parts, "\n".join(markup.warned(self.cautions))]))
        raise LabError(f"'{format}' is not a format of compare. {suggestion(format, FORMATS)}")

    def _tables(self) -> list[markup.Table]:
        return [*(section.table() for section in self.sections), *self.unpaired]

    def _closing(self) -> list[str]:
        return [*([LEGEND] if self.sections else []), *self.cautions]
