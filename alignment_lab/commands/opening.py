"""What `study` and `train` do first: read the recipe and choose the run directory. Imports no torch."""

from pathlib import Path

from alignment_lab.errors import LabError
from alignment_lab.hashing import digest
from alignment_lab.recipe import Overrides, Recipe, load_recipe
from alignment_lab.runs import DEFAULT_ROOT, Run


def open_study(recipe: str | Path, overrides: Overrides, out: str | Path | None) -> tuple[Recipe, Run]:
    settings = load_recipe(recipe, overrides)
    return settings, Run(out or _default_folder(recipe, settings), "study")


def _default_folder(recipe: str | Path, settings: Recipe) -> Path:
    """runs/<recipe>, with a suffix if overrides change what is trained, so that variants lie side by side."""
    name = Path(recipe).stem
    try:
        unchanged = _trained(load_recipe(recipe)) == _trained(settings)
    except LabError:  # a recipe may need overrides to be complete
        unchanged = False
    return DEFAULT_ROOT / (name if unchanged else f"{name}-{digest(_trained(settings))[:6]}")


def _trained(settings: Recipe) -> list[object]:
    return [settings.model.name, settings.model.revision, settings.model.precision, settings.training_keys()]
