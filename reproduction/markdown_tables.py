"""The tables that the manual shows of its experiments. Tests check that its pages hold them as printed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from alignment_lab.eval.paired import Change
from alignment_lab.report.wording import number, signed

HEADINGS = {
    "format_prob": "Format probability",
    "ece": "ECE",
    "nll": "NLL",
    "lead": "Overconfidence gap (dpo-choice minus this scheme)",
    "split": "Overconfidence gap (Choice minus Format)",
    "gap": "ECE gap (base-kl minus this method)",
}


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    is_change: bool = True

    @classmethod
    def of(cls, change: Change) -> Self:
        return cls(change.value, change.low or 0.0, change.high or 0.0)

    def __str__(self) -> str:
        value, low, high = map(signed if self.is_change else number, (self.value, self.low, self.high))
        return f"{value} [{low}, {high}]"


def show(corner: str, lines: Mapping[str, Mapping[str, object]], *columns: str) -> None:
    """Print a Markdown table, unless it has no lines."""
    if not lines:
        return
    headings = " | ".join(HEADINGS.get(column, column[0].upper() + column[1:]) for column in columns)
    print(f"\n| {corner} | {headings} |\n| --- |{' ---: |' * len(columns)}")
    for name, cells in lines.items():
        print(f"| {name} | {' | '.join(str(cells.get(column, '')) for column in columns)} |")
