"""Keeping a run's figures/ folder up to date, without touching a file that we did not write."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, count
from pathlib import Path

from alignment_lab.hashing import digest, digest_files
from alignment_lab.report.charts import Chart
from alignment_lab.runs import layout
from alignment_lab.runs.run import Run
from alignment_lab.storage import write_json

_ENDINGS = (".png", ".svg", ".pdf")


def update(run: Run, charts: Sequence[Chart], pdf: bool = False) -> list[Chart]:
    """Draw the charts that have changed, and return them all under the names of their files.

    Each is saved as PNG and SVG, and as PDF if that is asked for or was before.
    """
    folder, drawn = run.path / layout.FIGURES, run.drawn_figures()
    endings = _ENDINGS if pdf or any(name.endswith(".pdf") for name in drawn) else _ENDINGS[:2]
    theirs = {path.name for path in folder.glob("*")} - drawn.keys()
    wanted: dict[str, str] = {}
    named, stale = [], []
    for chart in charts:
        chart = replace(chart, name=_free_name(chart.name, endings, theirs | wanted.keys()))
        named.append(chart)
        paths, key = [folder / (chart.name + ending) for ending in endings], _digest(chart)
        wanted |= {path.name: key for path in paths}
        if paths := [path for path in paths if drawn.get(path.name) != key or not path.is_file()]:
            stale.append((chart, paths))

    for name in drawn.keys() - wanted.keys():
        if (folder / name).is_file():
            (folder / name).unlink()
    if stale:
        from alignment_lab.report.drawing import save  # matplotlib is slow to import.

        # If drawing is interrupted, these files are then known to be ours, and to be out of date.
        unfinished = {path.name: "" for _, paths in stale for path in paths}
        write_json(folder / layout.FIGURE_INDEX, wanted | unfinished)
        for chart, paths in stale:
            save(chart, paths)
    if stale or wanted != drawn:
        write_json(folder / layout.FIGURE_INDEX, wanted)
    return named


def _free_name(name: str, endings: Sequence[str], taken: Collection[str]) -> str:
    """Return `name`, or `name-2` and so on if a file of that name is someone else's."""
    candidates = chain([name], (f"{name}-{number}" for number in count(2)))
    return next(each for each in candidates if not any(each + ending in taken for ending in endings))


def _digest(chart: Chart) -> str:
    panels = [
        [panel.plot.__name__, panel.title, panel.x_label, [*panel.rows], panel.data.to_json(orient="split")]
        for panel in chart.panels
    ]
    return digest(_drawing_code(), chart.title, panels)


@cache
def _drawing_code() -> str:
    return digest_files(sorted(Path(__file__).parent.glob("*.py")))
