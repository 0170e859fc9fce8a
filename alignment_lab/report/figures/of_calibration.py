"""The figures of a calibration: the paper's Fig. 8, and reliability before and after."""

from collections.abc import Iterator, Sequence

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.contenders import slug
from alignment_lab.eval.summary import Row
from alignment_lab.hashing import digest
from alignment_lab.report.calibration_table import cases, title
from alignment_lab.report.figures.charts import (
    FURTHER_COLOURS,
    GREY,
    INK,
    Categories,
    Chart,
    Diagram,
    Mark,
    Point,
    Reliability,
    Strip,
)
from alignment_lab.report.layout import task_key

_METHODS = ("temperature", "constant", "kde", "base-kl", "daca")
_COLOURS = {"none": GREY, **dict(zip(_METHODS, FURTHER_COLOURS, strict=False))}


def calibration_charts(rows: Sequence[Row]) -> Iterator[Chart]:
    for case in cases(rows):
        first = case[0]
        task = slug(first["task"]) + (
            "" if slug(first["task"]) == first["task"] else digest(first["task"])[:6]
        )
        name = f"{task}-{PromptConfig.of(first)}"
        caption = "Bars are for the first draw of examples. All figures are renormalised over the letters."
        yield Chart(name, title(case), caption, _methods(case), task_key(first), headline=True)
        diagrams = [
            Diagram(_name(row), _COLOURS[row["method"]], row["ece_normalized"], row["reliability"])
            for row in case
        ]
        caption = "Before calibration, and after each method. Points under the diagonal are overconfident."
        content = Reliability(diagrams, "confidence, renormalised")
        yield Chart(f"{name}-reliability", title(case), caption, content, task_key(first))


def _name(row: Row) -> str:
    if row["method"] == "none":
        return "none (before)"
    return row["method"] + ("" if row["temperature"] is None else f", T = {row['temperature']:.2f}")


def _methods(case: Sequence[Row]) -> Categories:
    def points(metric: str) -> list[Point]:
        return [
            Point(
                place,
                Mark("", _COLOURS[row["method"]]),
                row[f"{metric}_normalized"],
                row["intervals"][f"{metric}_normalized"],
                [draw[metric] for draw in row["draws"] if len(row["draws"]) > 1],
            )
            for place, row in enumerate(case)
        ]

    base = case[0]["base"]
    of_base = [(Mark(f"base, {base['shots']}-shot", INK, dash="--"), base["ece_normalized"])] if base else []
    strips = [
        Strip("ECE", points("ece"), of_base, limit=None),
        Strip("confidence", points("confidence"), [(Mark("accuracy", INK), case[0]["accuracy"])]),
    ]
    return Categories([_name(row) for row in case], strips, repeats="each draw of examples")
