"""One task's comparison as a figure, after the paper's Fig. 7."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from alignment_lab.report.layout import HEADINGS, Block, Line

# Okabe and Ito's palette, which colour-blind readers can tell apart.
SCHEME_COLOURS = {
    "sft-format": "#56B4E9",
    "sft-choice": "#E69F00",
    "sft-mixed": "#009E73",
    "dpo-format": "#0072B2",
    "dpo-choice": "#D55E00",
    "dpo-mixed": "#CC79A7",
}
_OTHER = "#999999"
_REFERENCE_STYLES = ["-", "--", ":", "-."]


def comparison_figure(block: Block) -> Figure:
    """A bar for each line of the block. Where schemes are compared, the base model is drawn as lines."""
    bars = [line for line in block.lines if not line.is_base] or block.lines
    references = [line for line in block.lines if line not in bars]
    metrics = [
        "accuracy",
        "confidence",
        "ece",
        "letter_mass" if block.first["format"] == "bare" else "format_prob",
    ]
    figure = Figure(figsize=(11, 1.7 + 0.33 * len(bars)), dpi=150, layout="constrained")
    panels = figure.subplots(1, len(metrics), sharey=True)
    for axes, metric in zip(panels, metrics, strict=True):
        _panel(axes, metric, bars, references)
    labels = [f"{line.label} (step {line.steps})" if line.first["step"] else line.label for line in bars]
    panels[0].set_yticks(range(len(bars)), labels, parse_math=False)
    panels[0].invert_yaxis()
    figure.suptitle(block.title, parse_math=False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def _panel(axes: Axes, metric: str, bars: Sequence[Line], references: Sequence[Line]) -> None:
    stages = list(dict.fromkeys(line.first["stage"] for line in bars if "stage" in line.first))
    stage_colours = dict(zip(stages, SCHEME_COLOURS.values(), strict=False))
    for place, line in enumerate(bars):
        colour = stage_colours.get(line.first.get("stage")) or SCHEME_COLOURS.get(line.name, _OTHER)
        axes.barh(place, line.mean(metric) or 0.0, height=0.7, color=colour)
        if line.repeats:
            values = [row[metric] for row in line.rows]
            marks = axes.plot(values, [place] * len(values), "k.", markersize=4)[0]
        else:
            marks = axes.plot(
                line.first["intervals"][metric], [place, place], "k|-", linewidth=0.8, markersize=4
            )[0]
        marks.set_label("each seed or draw" if line.repeats else "95% interval over questions")
        if any(bool(earlier.repeats) == bool(line.repeats) for earlier in bars[:place]):
            marks.set_label("_in the legend already")
    for index, line in enumerate(references):
        style = _REFERENCE_STYLES[index % len(_REFERENCE_STYLES)]
        label = line.label if line.first["shots"] else f"{line.label}, 0-shot"
        axes.axvline(line.mean(metric) or 0.0, color="#444444", linestyle=style, linewidth=1.1, label=label)
    axes.set_title(HEADINGS[metric], fontsize=11)
    axes.set_xlim(0, None if metric == "ece" else 1.02)
    axes.spines[["top", "right"]].set_visible(False)
