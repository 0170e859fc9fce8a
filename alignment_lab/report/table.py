"""The figures of each line of a task, as a table."""

from collections.abc import Iterator, Sequence
from textwrap import fill

from alignment_lab.report import markup
from alignment_lab.report.cautions import block_cautions, study_cautions
from alignment_lab.report.layout import HEADINGS, Block

LEGEND = "ECE noise: a perfectly calibrated model's ECE stays under it 95% of the time."


def level_table(block: Block) -> markup.Table:
    return markup.Table(
        block.title, ["", "step", *HEADINGS.values()], list(_cells(block)), block_cautions(block)
    )


def text_table(blocks: Sequence[Block]) -> str:
    closing = [fill(text, markup.WIDTH) for text in (LEGEND, *study_cautions(blocks))]
    return "\n\n".join([*(markup.text(level_table(block)) for block in blocks), *closing])


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _cells(block: Block) -> Iterator[list[str]]:
    """The body of a block's table. Repeats give their mean, with the standard deviation below it."""
    for line in block.lines:
        yield [line.label, line.steps, *(number(line.mean(metric)) for metric in HEADINGS)]
        if line.repeats:
            yield [f"  sd, {line.repeats}", "", *(number(line.spread(metric)) for metric in HEADINGS)]
