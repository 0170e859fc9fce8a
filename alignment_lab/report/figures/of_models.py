"""The figures of a study of several models: the paper's Figs. 3 to 5."""

from collections.abc import Iterator, Sequence
from statistics import mean

from alignment_lab.report.differences import Analysis
from alignment_lab.report.figures.charts import (
    FURTHER_COLOURS,
    MARKERS,
    Categories,
    Chart,
    Mark,
    Palette,
    Point,
    Strip,
    point,
    shown_metrics,
)
from alignment_lab.report.figures.of_schemes import file_name, reliability
from alignment_lab.report.layout import TITLES, Block, Line, grouped, task_key, task_name


def model_charts(analysis: Analysis) -> Iterator[Chart]:
    palette = Palette(analysis.rows)
    yield from _averages(analysis.blocks, palette)
    for block in analysis.blocks:
        families = grouped(block.lines, lambda line: line.first["family"])
        if len(families) > 1:
            yield _grid(block, palette)
        for number, lines in enumerate(families, 1):
            if len(families) == 1:
                yield _chain(Block(lines), "")
            elif len(_distinct(lines, "stage")) > 2:
                yield _chain(Block(lines), f"-family-{number}")
        yield reliability(block, analysis.shelf, palette)


def _distinct(lines: Sequence[Line], key: str) -> list[str]:
    return list(dict.fromkeys(line.first[key] for line in lines))


def _marks(lines: Sequence[Line], palette: Palette) -> list[Mark]:
    """Colour gives the stage, and shape the setting."""
    settings = list(dict.fromkeys(line.setting for line in lines))
    return [
        Mark(
            f"{line.first['stage']}, {line.setting}",
            palette.of(line.first),
            MARKERS[settings.index(line.setting) % len(MARKERS)],
            hollow=not line.first["shots"],
        )
        for line in lines
    ]


def _strips(block: Block, key: str, marks: Sequence[Mark]) -> list[Strip]:
    places = _distinct(block.lines, key)
    return [
        Strip(
            TITLES[metric],
            [
                point(places.index(line.first[key]), mark, line, metric)
                for line, mark in zip(block.lines, marks, strict=True)
            ],
            limit=None if metric == "ece" else 1.0,
        )
        for metric in shown_metrics(block.first)
    ]


def _grid(block: Block, palette: Palette) -> Chart:
    """Fig. 4."""
    strips = _strips(block, "family", _marks(block.lines, palette))
    content = Categories(_distinct(block.lines, "family"), strips, "dots")
    caption = "Each family's stages, with and without demonstrations."
    return Chart(file_name(block.lines[0]), block.title, caption, content, task_key(block.first), True)


def _chain(block: Block, ending: str) -> Chart:
    """Fig. 5."""
    settings = list(dict.fromkeys(line.setting for line in block.lines))
    marks = [
        Mark(
            line.setting,
            FURTHER_COLOURS[0],
            MARKERS[settings.index(line.setting) % len(MARKERS)],
            "-" if line.first["shots"] else "--",
            hollow=not line.first["shots"],
        )
        for line in block.lines
    ]
    return Chart(
        file_name(block.lines[0], ending),
        f"{block.first['family']} on {block.title}",
        "One model through the stages of its alignment, from top to bottom.",
        Categories(_distinct(block.lines, "stage"), _strips(block, "stage", marks), "chain"),
        task_key(block.first),
        headline=not ending,
    )


def _averages(blocks: Sequence[Block], palette: Palette) -> Iterator[Chart]:
    """Fig. 3. A mean is over only the tasks, formats and styles in which every model was scored."""
    everyone = {line.label for block in blocks for line in block.lines}
    complete = [block for block in blocks if {line.label for line in block.lines} == everyone]
    if len(complete) < 2:
        return
    models = grouped((line for block in complete for line in block.lines), lambda line: line.label)
    firsts = [lines[0] for lines in models]
    families = _distinct(firsts, "family")
    strips = [
        Strip(
            TITLES[metric],
            [
                Point(
                    families.index(lines[0].first["family"]),
                    mark,
                    mean(line.mean(metric) or 0.0 for line in lines),
                )
                for lines, mark in zip(models, _marks(firsts, palette), strict=True)
            ],
            limit=None if metric == "ece" else 1.0,
        )
        for metric in ("accuracy", "ece", "confidence")
    ]
    tasks = ", ".join(dict.fromkeys(task_name(block.first) for block in complete))
    formats = ", ".join(dict.fromkeys(block.first[key] for key in ("format", "style") for block in complete))
    caption = "Each task and format has equal weight, whatever its number of questions."
    yield Chart("all-tasks", f"Mean over {tasks}: {formats}", caption, Categories(families, strips, "dots"))
