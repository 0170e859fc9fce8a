"""`alignment-lab data`: write each scheme's training data as text."""

from itertools import chain
from pathlib import Path

from alignment_lab.config.sweeps import Overrides, load_recipe
from alignment_lab.data_gen.sources import TrainingSource
from alignment_lab.errors import LabError
from alignment_lab.training.data_files import is_data_file, write_rows
from alignment_lab.training.schemes import load_schemes


def generate_data(recipe: str | Path, overrides: Overrides = (), *, out: str | Path) -> list[Path]:
    """Write `out/<scheme>.jsonl` for the recipe's first seed, in training order. No model is needed.

    Data files from an earlier call are replaced. Any other file of such a name is refused.
    """
    config = load_recipe(recipe, overrides)
    schemes = load_schemes(config.schemes)
    if not schemes:
        raise LabError(f"{recipe} trains no scheme, so it has no data. Choose another recipe.")
    files = {Path(out).expanduser() / f"{name}.jsonl": scheme for name, scheme in schemes.items()}
    for path in files:
        if path.exists() and not is_data_file(path, config.wording):
            raise LabError(
                f"{path} exists, and alignment-lab did not write it. Move it, or use another --out."
            )
    groups = TrainingSource(config).groups(config.seeds[0])
    write_rows(files, chain.from_iterable(groups), config.style, config.wording)
    return list(files)
