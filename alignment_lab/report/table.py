"""The comparison as text for an 80-column terminal."""

from collections.abc import Iterator, Sequence
from textwrap import fill

from alignment_lab.report.cautions import block_cautions, study_cautions
from alignment_lab.report.layout import HEADINGS, Block

WIDTH = 80
LEGEND = "ECE noise: a perfectly calibrated model's ECE stays under it 95% of the time."


def cells(block: Block) -> Iterator[list[str]]:
    """The body of a block's table. Repeats give their mean, with the standard deviation below it."""
    for line in block.lines:
        yield [line.label, line.steps, *(_number(line.mean(metric)) for metric in HEADINGS)]
        if line.repeats:
            yield [f"  sd, {line.repeats}", "", *(_number(line.spread(metric)) for metric in HEADINGS)]


def text_table(blocks: Sequence[Block]) -> str:
    closing = [fill(text, WIDTH) for text in (LEGEND, *study_cautions(blocks))]
    return "\n\n".join([*map(_block_text, blocks), *closing])


def _block_text(block: Block) -> str:
    headings = [heading.rpartition(" ") for heading in ("", "step", *HEADINGS.values())]
    grid = [[words[0] for words in headings], [words[2] for words in headings], *cells(block)]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    room = WIDTH - sum(widths[1:]) - 2 * len(widths[1:])
    label_width = min(widths[0], room)
    lines = [fill(block.title, WIDTH)]
    for label, *figures in grid:
        if len(label) > label_width:
            lines.append(label)
            label = ""
        aligned = (figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=True))
        lines.append("  ".join([label.ljust(label_width), *aligned]).rstrip())
    lines += [
        fill(text, WIDTH, initial_indent="! ", subsequent_indent="  ") for text in block_cautions(block)
    ]
    return "\n".join(lines)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
