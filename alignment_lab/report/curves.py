"""Metrics over training steps, with the base and every checkpoint on the same questions."""

from statistics import mean

from alignment_lab.eval.paired import point_figures
from alignment_lab.eval.pairing import Shelf
from alignment_lab.eval.summary import Row
from alignment_lab.report.differences import Lineage
from alignment_lab.report.layout import grouped

Curve = dict[int, dict[str, float | None]]
"""The figures at each step. Step 0 is the base model."""


def seed_curves(lineage: Lineage, rows: list[Row], shelf: Shelf) -> list[Curve]:
    """One for each seed among `rows`, which are one scheme's."""
    base = shelf.scores(lineage.base.first, lineage.ids)
    return [
        {0: point_figures(base, base)}
        | {
            row["step"]: point_figures(base, shelf.scores(row, lineage.ids))
            for row in sorted(same, key=lambda row: row["step"])
        }
        for same in grouped(rows, lambda row: row["seed"])
    ]


def mean_curve(curves: list[Curve]) -> Curve:
    """Only at steps that every seed has, so that a seed's stopping cannot bend it."""
    return {
        step: {
            metric: None if value is None else mean(curve[step][metric] or 0.0 for curve in curves)
            for metric, value in figures.items()
        }
        for step, figures in curves[0].items()
        if all(step in curve for curve in curves)
    }
