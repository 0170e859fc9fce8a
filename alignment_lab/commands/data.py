"""`alignment-lab data`: one data set for each scheme."""

from itertools import chain
from pathlib import Path

from alignment_lab.config.sweeps import Overrides, load_recipe
from alignment_lab.data_gen.rows import write_rows
from alignment_lab.data_gen.schemes import load_schemes
from alignment_lab.data_gen.sources import TrainingSource
from alignment_lab.errors import LabError


def generate_data(recipe: str | Path, overrides: Overrides = (), *, out: str | Path) -> list[Path]:
    """Write `out/<scheme>.jsonl` for the recipe's first seed, in training order. No model is needed."""
    settings = load_recipe(recipe, overrides)
    schemes = load_schemes(settings.schemes)
    if not schemes:
        raise LabError(f"{recipe} trains no scheme, so it has no data. Choose another recipe.")
    groups = TrainingSource(settings).groups(settings.seeds[0])
    files = {Path(out).expanduser() / f"{name}.jsonl": scheme for name, scheme in schemes.items()}
    write_rows(files, chain.from_iterable(groups), settings.style)
    return list(files)
