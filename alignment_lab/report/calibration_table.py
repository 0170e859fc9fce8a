"""The post-hoc methods side by side, as text."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from textwrap import fill

from alignment_lab.eval.summary import Row
from alignment_lab.report.cautions import at_chance
from alignment_lab.report.layout import task_name
from alignment_lab.report.markup import WIDTH, Table, aligned, warned
from alignment_lab.report.table import number

BADLY_CALIBRATED = 0.1
HEADINGS = ["method", "T", "accuracy", "confidence", "ECE", "95% interval", "T sd", "ECE sd"]
LEGEND = "Figures are for the first draw of examples, and 'sd' is over all draws. Gains count against 'none'."


def cases(rows: Sequence[Row]) -> list[list[Row]]:
    """The rows of each task and setting, `none` first."""
    return [list(same) for _, same in groupby(rows, lambda row: (row.get("runs"), row["predictions"]))]


def title(rows: Sequence[Row]) -> str:
    row = rows[0]
    setting = f"{row['shots']}-shot, {row['format']}, {row['style']}"
    return f"{task_name(row)}: {row['n']:,} questions, {setting}"


def cells(rows: Sequence[Row]) -> Iterator[list[str]]:
    for row in rows:
        for suffix in ("_normalized", "") if row["method"] == "none" else ("",):
            raw = row["method"] == "none" and not suffix
            low, high = row["intervals"][f"ece{suffix}"]
            figures = [f"{row[key]:.3f}" for key in ("accuracy", f"confidence{suffix}", f"ece{suffix}")]
            spreads = [number(row["spread"]["temperature"], 2), number(row["spread"]["ece"], 3)]
            name = "none, raw" if raw else row["method"]
            yield [name, number(row["temperature"], 2), *figures, f"{low:.3f}-{high:.3f}", *spreads]


def cautions(rows: Sequence[Row]) -> Iterator[str]:
    if base := rows[0]["base"]:
        said = f"The base model ({base['shots']}-shot)"
        if at_chance(base):
            yield f"{said} is near chance ({base['accuracy']:.2f}): base-kl and daca match a guess."
        if base["ece_normalized"] > max(BADLY_CALIBRATED, base["ece_floor_95_normalized"]):
            yield f"{said} is badly calibrated (ECE {base['ece_normalized']:.2f}), and passes that on."
    for row in rows:
        fits = len(row["draws"]) * (max(len(row["subjects"]), 1) if row["per_subject"] else 1)
        for text in dict.fromkeys(each["caution"] for each in row["cautions"]):
            count = sum(each["caution"] == text for each in row["cautions"])
            yield f"{row['method']}: in {count} of {fits} fits, {text}."
    if any(row["per_subject"] for row in rows):
        yield "Each subject has its own fit, and T is their median."


def named_cautions(rows: Sequence[Row]) -> Iterator[str]:
    """Those of every calibration among `rows`, for where its table is not at hand."""
    for case in cases([row for row in rows if "method" in row]):
        yield from (f"{task_name(case[0])}: {text}" for text in cautions(case))


def method_table(case: Sequence[Row]) -> Table:
    return Table(title(case), HEADINGS, list(cells(case)), list(cautions(case)))


def calibration_text(rows: Sequence[Row]) -> str:
    blocks = [
        "\n".join([fill(table.title, WIDTH), *aligned([table.headings, *table.rows]), *warned(table.notes)])
        for table in map(method_table, cases(rows))
    ]
    return "\n\n".join([*blocks, fill(LEGEND, WIDTH)])
