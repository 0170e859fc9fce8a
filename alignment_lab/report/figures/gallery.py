"""A run's figures/ folder, kept up to date. A figure whose data is unchanged is not drawn again."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from alignment_lab.hashing import digest, digest_files
from alignment_lab.report.differences import Analysis
from alignment_lab.report.figures.charts import Chart
from alignment_lab.report.figures.of_calibration import calibration_charts
from alignment_lab.report.figures.of_models import model_charts
from alignment_lab.report.figures.of_schemes import scheme_charts
from alignment_lab.storage import read_json, remove, write_json

_INDEX = ".drawn.json"


def charts_of(analysis: Analysis) -> list[Chart]:
    if "method" in analysis.rows[0]:
        return list(calibration_charts(analysis.rows))
    staged = all("family" in row for row in analysis.rows)
    return list(model_charts(analysis) if staged else scheme_charts(analysis))


def update(folder: Path, charts: Sequence[Chart], pdf: bool = False) -> None:
    """Write each chart as PNG and SVG, and as PDF if that is asked for or was before."""
    drawn = _drawn(folder)
    suffixes = [".png", ".svg", *([".pdf"] if pdf or any(name.endswith(".pdf") for name in drawn) else [])]
    wanted: dict[str, str] = {}
    stale: list[tuple[Chart, list[Path]]] = []
    for chart in charts:
        key = digest(_drawing_code(), chart.title, repr(chart.content))
        names = [chart.name + suffix for suffix in suffixes]
        wanted |= dict.fromkeys(names, key)
        if paths := [folder / n for n in names if drawn.get(n) != key or not (folder / n).is_file()]:
            stale.append((chart, paths))
    for path in folder.glob("*"):
        if path.name in drawn.keys() - wanted.keys():
            remove(path)
    if stale:
        from alignment_lab.report.figures.drawing import save  # matplotlib is slow to import

        # Until it is redrawn, a file is ours but vouched for by no digest.
        write_json(folder / _INDEX, wanted | {path.name: "" for _, paths in stale for path in paths})
        for chart, paths in stale:
            save(chart, paths)
    if stale or wanted != drawn:
        write_json(folder / _INDEX, wanted)


def drawn_files(folder: Path, suffix: str) -> list[Path]:
    """Ours, and none that the user has put there."""
    return [folder / name for name in _drawn(folder) if name.endswith(suffix)]


def _drawn(folder: Path) -> dict[str, str]:
    return read_json(folder / _INDEX) if (folder / _INDEX).is_file() else {}


@cache
def _drawing_code() -> str:
    return digest_files(Path(__file__).with_name(name) for name in ("canvas.py", "drawing.py"))
