"""A table as text, Markdown, LaTeX, HTML or CSV. Whatever a cell holds stays text."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from textwrap import fill
from typing import Any

import pandas as pd
import rich.table
from markupsafe import Markup, escape
from rich.cells import cell_len
from rich.console import Console

WIDTH = 80
_NAME_WIDTH = 20
"""A longer name is wrapped before a table is split."""
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After the \\ that ends a row, a bracket or a star would be read as its option.
    "]": "{]}",
    "*": "{*}",
}


@dataclass(frozen=True)
class Table:
    title: str
    """It may have several lines."""
    cells: pd.DataFrame
    """Strings. The index names the rows, and a cell's second line, if it has one, is its interval."""

    @property
    def caption(self) -> str:
        return self.title.replace("\n", ". ")

    def text(self) -> str:
        """Lay the table out in 80 columns. Columns that do not fit go into a further table below."""
        # Intervals are shortened from [-0.033, +0.027] to [-.033,+.027].
        cells = self.cells.replace(
            {r"(?<=,) (?=[+\-\d])": "", r"(?<=[\[,+-])0(?=\.\d+[,\]])": ""}, regex=True
        )
        parts = [_rendered(cells.iloc[:, columns]) for columns in _columns_that_fit(cells)]
        return "\n".join([*map(wrapped, self.title.splitlines()), "\n\n".join(parts)])

    def markdown(self) -> str:
        head, *body = ([_markdown_text(cell) for cell in row] for row in self._grid())
        rule = [":--", *["--:"] * (len(head) - 1)]
        lines = (f"| {' | '.join(row)} |" for row in [head, rule, *body])
        return "\n".join([f"### {_markdown_text(self.caption)}", "", *lines])

    def latex(self) -> str:
        """Return a table for the booktabs and graphicx packages."""
        head, *body = ([_latex_cell(cell) for cell in row] for row in self._grid())
        columns = "l" + "r" * (len(head) - 1)
        tabular = pd.DataFrame(body, columns=head).to_latex(index=False, column_format=columns)
        opening = [
            r"\begin{table}",
            rf"\caption{{{_latex_text(self.caption)}}}",
            r"\resizebox{\linewidth}{!}{%",
        ]
        return "\n".join([*opening, tabular.rstrip() + "}", r"\end{table}"])

    def html(self) -> Markup:
        head, *body = self._grid()
        cells = pd.DataFrame([map(_html_cell, row) for row in body], columns=[*map(escape, head)])
        return Markup(cells.to_html(index=False, escape=False, border=0))

    def _grid(self) -> list[list[str]]:
        """Return the headings and then each row, with the names of the rows as ordinary cells."""
        names = self.cells.index.to_frame().to_numpy().tolist()
        rows = [name + row for name, row in zip(names, self.cells.to_numpy().tolist(), strict=True)]
        return [[*(name or "" for name in self.cells.index.names), *self.cells.columns], *rows]


def wrapped(text: str, first: str = "", later: str = "") -> str:
    return fill(text, WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)


def warned(cautions: Iterable[str]) -> str:
    return "\n".join(wrapped(text, "! ", "  ") for text in cautions)


def paragraphs(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts))


def for_notebook(tables: Iterable[Table], notes: Iterable[str]) -> str:
    """Return HTML for Jupyter, whose MathJax is told to leave dollar signs alone."""
    parts = [Markup("<p><b>{}</b></p>{}").format(table.caption, table.html()) for table in tables]
    parts += [Markup("<p>{}</p>").format(note) for note in notes]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def as_csv(records: Sequence[Mapping[str, Any]]) -> str:
    """Write flat records so that a spreadsheet takes no text for a formula."""
    text = io.StringIO()
    # Text is always quoted, so that a spreadsheet set to split at semicolons or tabs keeps it in one cell.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_inert, record) for record in records[:1])
    writer.writerows(map(_inert, record.values()) for record in records)
    return text.getvalue()


def _columns_that_fit(cells: pd.DataFrame) -> Iterator[list[int]]:
    room = WIDTH - sum(width + 1 for width in _name_widths(cells))
    columns: list[int] = []
    used = -1
    for position, (heading, column) in enumerate(cells.items()):
        width = _width(str(heading), column) + 1
        if columns and used + width > room:
            yield columns
            columns, used = [], -1
        columns.append(position)
        used += width
    yield columns


def _name_widths(cells: pd.DataFrame) -> list[int]:
    levels = (cells.index.get_level_values(level) for level in range(cells.index.nlevels))
    return [min(_width(level.name or "", level), _NAME_WIDTH) for level in levels]


def _width(heading: str, cells: Iterable[str]) -> int:
    """A heading may be wrapped between its words, and a cell only at its own line breaks."""
    pieces = [*heading.split(), *(line for cell in cells for line in cell.splitlines())]
    return max([6, *map(cell_len, pieces)])


def _rendered(cells: pd.DataFrame) -> str:
    table = rich.table.Table(box=None, padding=(0, 0, 0, 1), pad_edge=False)
    for name in cells.index.names:
        table.add_column(name or "", overflow="fold")
    for heading, column in cells.items():
        table.add_column(str(heading), justify="right", width=_width(str(heading), column))
    previous = None
    for (first, *more), row in zip(cells.index.to_frame().to_numpy(), cells.to_numpy(), strict=True):
        table.add_row("" if more and first == previous else first, *more, *row)
        previous = first
    output = io.StringIO()
    console = Console(
        file=output, width=WIDTH, color_system=None, markup=False, emoji=False, force_jupyter=False
    )
    console.print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", " ".join(text.split()))


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))


def _latex_cell(text: str) -> str:
    return re.sub(r"(?<![\w=])-(?=\d)", "$-$", _latex_text(text))


def _html_cell(text: str) -> Markup:
    value, _, interval = text.partition("\n")
    shown = Markup("<strong>{}</strong>").format(value) if value.endswith("*") else escape(value)
    return shown + Markup("<br><small>{}</small>").format(interval) if interval else shown


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell
