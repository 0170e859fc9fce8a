"""Tables of text for a terminal, Markdown and LaTeX. Whatever a cell holds stays text."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from textwrap import fill

WIDTH = 80
_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After the \\ that ends a row, either of these would be read as its option.
    "]": "{]}",
    "*": "{*}",
}


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)


def aligned(grid: Sequence[Sequence[str]], gap: int = 2) -> list[str]:
    """Labels to the left and figures to the right. A label too long for its column gets its own line."""
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    label_width = max(min(widths[0], WIDTH - sum(widths[1:]) - gap * len(widths[1:])), 0)
    lines = []
    for label, *figures in grid:
        if len(label) > label_width:
            lines.append(fill(label, WIDTH, subsequent_indent="    ", break_on_hyphens=False))
            label = ""
        if label or any(figures):
            cells = [label.ljust(label_width), *map(str.rjust, figures, widths[1:])]
            lines.append((" " * gap).join(cells).rstrip())
    return lines


def warned(notes: Iterable[str]) -> list[str]:
    return [
        fill(note, WIDTH, initial_indent="! ", subsequent_indent="  ", break_on_hyphens=False)
        for note in notes
    ]


def text(table: Table) -> str:
    """A heading's last word goes under the others, to keep the columns narrow."""
    above, _, below = zip(*(heading.rpartition(" ") for heading in table.headings), strict=True)
    return "\n".join([fill(table.title, WIDTH), *aligned([above, below, *table.rows]), *warned(table.notes)])


def markdown(table: Table) -> str:
    rule = [":--", *["--:"] * (len(table.headings) - 1)]
    head, *body = ([markdown_text(cell) for cell in row] for row in [table.headings, *table.rows])
    grid = "\n".join(f"| {' | '.join(row)} |" for row in [head, rule, *body])
    return "\n\n".join([f"### {markdown_text(table.title)}", grid, *map(markdown_text, table.notes)])


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", " ".join(text.split()))


def latex(table: Table) -> str:
    """For the booktabs and graphicx packages."""
    head, *body = (" & ".join(map(_latex_cell, row)) + r" \\" for row in [table.headings, *table.rows])
    return "\n".join(
        [
            r"\begin{table}",
            rf"\caption{{{latex_text(' '.join([table.title + '.', *table.notes]))}}}",
            r"\resizebox{\linewidth}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(table.headings) - 1)}}}",
            *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
        ]
    )


def latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))


def _latex_cell(text: str) -> str:
    return re.sub(r"(?<![\w=])-(?=\d)", "$-$", latex_text(text))
