"""The figures of a study of schemes, or of one evaluated model."""

from collections.abc import Iterator, Sequence
from itertools import cycle

from alignment_lab.contenders import slug
from alignment_lab.eval.metrics import reliability_bins
from alignment_lab.eval.pairing import Shelf
from alignment_lab.hashing import digest
from alignment_lab.report.curves import Curve, mean_curve, seed_curves
from alignment_lab.report.differences import Analysis, Lineage
from alignment_lab.report.figures.charts import (
    DASHES,
    INK,
    MARKERS,
    Categories,
    Chart,
    Curves,
    Diagram,
    Mark,
    Palette,
    Plot,
    Reliability,
    Strip,
    Trace,
    point,
    shown_metrics,
)
from alignment_lab.report.layout import TITLES, Block, Line, grouped, lines_of, task_key, task_title


def scheme_charts(analysis: Analysis) -> Iterator[Chart]:
    """A sweep over models gets a set for each, as each has its own base."""
    palette = Palette(analysis.rows)
    for block in analysis.blocks:
        for lines in grouped(block.lines, _model):
            yield _overview(Block(lines), palette)
            for lineage in analysis.lineages:
                if any(lineage.base is line for line in lines):
                    yield _training(lineage, lines, analysis.shelf, palette)
            yield reliability(Block(lines), analysis.shelf, palette)


def file_name(line: Line, ending: str = "") -> str:
    """Names that `slug` would make alike get a digest, to stay apart."""
    name = "-".join(filter(None, [*task_key(line.first), _model(line)]))
    return slug(name) + ("" if slug(name) == name else f"-{digest(name)[:6]}") + ending


def _model(line: Line) -> str:
    return " ".join(str(value) for key, value in line.first["variant"].items() if key.startswith("model."))


def _short(line: Line) -> Line:
    """Without the model, which the figure's title names."""
    variant = {key: value for key, value in line.first["variant"].items() if not key.startswith("model.")}
    return Line([row | {"variant": variant} for row in line.rows])


def _heading(lines: Sequence[Line], counts: Sequence[int]) -> str:
    row = lines[0].first
    model = "" if "family" in row else f"{_model(lines[0]) or row['model']} on "
    return model + task_title(row, counts)


def _overview(block: Block, palette: Palette) -> Chart:
    """The paper's Fig. 7."""
    lines = [_short(line) for line in block.lines]
    bars = [line for line in lines if not line.is_base] or lines
    bases = [line for line in lines if line.is_base and bars is not lines]
    references = [(Mark(line.full_label, INK, dash=dash), line) for line, dash in zip(bases, cycle(DASHES))]
    strips = [
        Strip(
            TITLES[metric],
            [point(at, Mark("", palette.of(line.first)), line, metric) for at, line in enumerate(bars)],
            [(mark, line.mean(metric) or 0.0) for mark, line in references],
            None if metric == "ece" else 1.0,
        )
        for metric in shown_metrics(block.first)
    ]
    names = [f"{line.label} (step {line.steps})" if line.first["step"] else line.label for line in bars]
    caption = "These intervals are not paired: judge a difference by the tables of changes."
    return Chart(
        file_name(block.lines[0]),
        _heading(block.lines, [line.first["n"] for line in lines]),
        ("Final checkpoints, with the base model as lines. " if bases else "") + caption,
        Categories(names, strips),
        task_key(block.first),
        headline=True,
    )


def _training(lineage: Lineage, lines: Sequence[Line], shelf: Shelf, palette: Palette) -> Chart:
    series: list[tuple[Mark, Curve, bool]] = []
    markers = cycle(MARKERS)
    for same in grouped(lines_of(lineage.rows), lambda line: line.first["scheme"]):
        for line, dash in zip(same, cycle(DASHES)):
            # A Mixed scheme often retraces its Format scheme, which shows only if its marks are larger.
            large = line.first["scheme"].endswith("-format")
            colour = palette.of(line.first)
            mark = Mark(_short(line).label, colour, next(markers), dash, large, 6.5 if large else 3.5)
            seeds = seed_curves(lineage, line.rows, shelf)
            series += [(mark, each, True) for each in seeds if len(seeds) > 1]
            series.append((mark, mean_curve(seeds), False))

    def plot(x: str, y: str) -> Plot:
        traces = [
            Trace(mark, [*curve] if x == "step" else _along(curve, x), _along(curve, y), faint)
            for mark, curve, faint in series
        ]
        start = [(Mark(_short(lineage.base).full_label, INK, dash=":"), traces[0].y[0])]
        return Plot(TITLES.get(x, x), TITLES[y], traces, start, over_steps=x == "step")

    metrics = shown_metrics(lineage.base.first)
    return Chart(
        file_name(lineage.base, "-training"),
        _heading(lines, [len(lineage.ids)]) + ", 0-shot",
        "The base model (step 0) and every checkpoint, all on the same questions. In the last panel, a "
        "scheme that changes only the format goes straight up."
        + (" Faint lines are single seeds, and bold ones their mean." if series[0][2] else ""),
        Curves([*(plot("step", metric) for metric in [*metrics, "drift"]), plot("drift", metrics[-1])]),
        task_key(lineage.base.first),
    )


def _along(curve: Curve, metric: str) -> list[float]:
    return [figures[metric] or 0.0 for figures in curve.values()]


def reliability(block: Block, shelf: Shelf, palette: Palette) -> Chart:
    """Of each line's first seed and draw: pooling them would count each question several times."""
    diagrams = []
    for line in block.lines:
        scores, short = shelf.scores(line.first), _short(line)
        bins = reliability_bins(scores.confidence, scores.correct).as_lists()
        title = short.label if line.first["step"] else short.full_label
        if line.repeats:
            title += "".join(f", {key} {line.first[key]}" for key in ("seed", "draw") if line.count(key) > 1)
        diagrams.append(Diagram(title, palette.of(line.first), line.first["ece"], bins))
    return Chart(
        file_name(block.lines[0], "-reliability"),
        _heading(block.lines, [line.first["n"] for line in block.lines]),
        "Accuracy in each bin of confidence. Points under the diagonal are overconfident.",
        Reliability(diagrams),
        task_key(block.first),
    )
