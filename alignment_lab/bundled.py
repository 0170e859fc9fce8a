"""Where the shipped recipes, generator inputs and task definitions lie."""

import shutil
from pathlib import Path

from alignment_lab.errors import LabError, suggestion

_PACKAGE = Path(__file__).parent
# A wheel carries the folders inside the package; a checkout has them beside it.
ROOT = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent
RECIPES = ROOT / "recipes"
DATA_GEN = ROOT / "data_gen"
SCHEMES = DATA_GEN / "schemes"
TASKS = ROOT / "eval"


def names(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def find_yaml(name: str | Path, folder: Path, kind: str) -> Path:
    """The shipped file called `name`, or else the user's file at that path."""
    if str(name) in names(folder):
        return folder / f"{name}.yaml"
    path = Path(name).expanduser()
    if path.is_file():
        return path
    raise LabError(f"'{name}' is neither a shipped {kind} nor a file. {suggestion(str(name), names(folder))}")


def copy_to(folder: Path) -> list[Path]:
    """Copy the three shipped folders into `folder`, overwriting nothing."""
    copies = {source: folder / source.name for source in (RECIPES, DATA_GEN, TASKS)}
    for copy in copies.values():
        if copy.exists():
            raise LabError(f"{copy} exists already. Choose another folder.")
    return [shutil.copytree(source, copy) for source, copy in copies.items()]
