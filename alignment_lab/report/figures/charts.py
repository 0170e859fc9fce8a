"""A figure as plain data: all that is computed, and nothing that is drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle

from alignment_lab.eval.summary import Row
from alignment_lab.report.layout import Line

# Okabe and Ito's palette, then Paul Tol's muted one. Colour-blind readers can tell each set apart.
SCHEME_COLOURS = {
    "sft-format": "#56B4E9",
    "sft-choice": "#E69F00",
    "sft-mixed": "#009E73",
    "dpo-format": "#0072B2",
    "dpo-choice": "#D55E00",
    "dpo-mixed": "#CC79A7",
}
FURTHER_COLOURS = ["#AA4499", "#999933", "#44AA99", "#CC6677", "#88CCEE", "#DDCC77", "#882255", "#332288"]
GREY, INK = "#777777", "#333333"
MARKERS = "osD^vP<>Xp"
DASHES = ["-", "--", ":", "-."]


@dataclass(frozen=True)
class Mark:
    """How one series looks, and its name in the legend."""

    label: str
    colour: str
    marker: str = ""
    dash: str = "-"
    hollow: bool = False
    size: float = 4.5


@dataclass(frozen=True)
class Point:
    place: int
    mark: Mark
    value: float
    interval: Sequence[float] | None = None
    repeats: Sequence[float] = ()


@dataclass(frozen=True)
class Strip:
    """One metric, for each category."""

    title: str
    points: list[Point]
    references: list[tuple[Mark, float]] = field(default_factory=list)
    limit: float | None = 1.0


@dataclass(frozen=True)
class Categories:
    names: list[str]
    strips: list[Strip]
    style: str = "bars"
    """Or `dots`, or `chain` for dots that are joined."""
    repeats: str = "each seed or draw"


@dataclass(frozen=True)
class Trace:
    mark: Mark
    x: list[float]
    y: list[float]
    faint: bool = False


@dataclass(frozen=True)
class Plot:
    x_title: str
    y_title: str
    traces: list[Trace]
    references: list[tuple[Mark, float]] = field(default_factory=list)
    over_steps: bool = True


@dataclass(frozen=True)
class Curves:
    plots: list[Plot]


@dataclass(frozen=True)
class Diagram:
    title: str
    colour: str
    ece: float
    bins: dict[str, list]
    """As `ReliabilityBins.as_lists` gives them."""


@dataclass(frozen=True)
class Reliability:
    diagrams: list[Diagram]
    x_title: str = "confidence"


@dataclass(frozen=True)
class Chart:
    name: str
    """Of its files."""
    title: str
    caption: str
    content: Categories | Curves | Reliability
    task: tuple[str, str, str] | None = None
    """Where it belongs in the page. With none, it is about all tasks."""
    headline: bool = False


class Palette:
    """One colour for each scheme or stage, in every figure of a run."""

    def __init__(self, rows: Sequence[Row]) -> None:
        others = dict.fromkeys(each for row in rows if (each := _kind(row)) not in ("base", *SCHEME_COLOURS))
        self._colours = {"base": GREY, **SCHEME_COLOURS, **dict(zip(others, cycle(FURTHER_COLOURS)))}

    def of(self, row: Row) -> str:
        return self._colours[_kind(row)]


def point(place: int, mark: Mark, line: Line, metric: str) -> Point:
    """With each repeat if the line has several, and otherwise with its interval over questions."""
    value = line.mean(metric) or 0.0
    if line.repeats:
        return Point(place, mark, value, repeats=[row[metric] for row in line.rows])
    return Point(place, mark, value, line.first["intervals"][metric])


def shown_metrics(row: Row) -> list[str]:
    """Without an identifier, the letters' mass is what shows the model's preference of format."""
    return ["accuracy", "ece", "confidence", "letter_mass" if row["format"] == "bare" else "format_prob"]


def _kind(row: Row) -> str:
    return row.get("stage") or row["scheme"]
