"""Reading schemes from their YAML files. Importing this loads neither torch nor TRL."""

from collections.abc import Sequence
from pathlib import Path

from alignment_lab import bundled
from alignment_lab.config.schema import read_mapping, validate
from alignment_lab.errors import LabError, suggestion
from alignment_lab.runs.model_ref import BASE
from alignment_lab.training.objectives import OBJECTIVES
from alignment_lab.training.objectives.base import Scheme

__all__ = ["Scheme", "describe_definition", "load_schemes"]


def load_schemes(wanted: Sequence[str], listed: Sequence[str] = ()) -> dict[str, Scheme]:
    """Read the `wanted` schemes, given as shipped names or paths. Each is named after its file.

    A scheme that another starts from is added too, and comes before it. Its name is looked up among the
    recipe's `listed` schemes first, since it may be a user's file.
    """
    known = {Path(entry).stem: entry for entry in (*listed, *wanted)}
    paths: dict[str, Path] = {}
    schemes: dict[str, Scheme] = {}

    def add(entry: str) -> str:
        path = bundled.find_yaml(entry, bundled.SCHEMES, "scheme").resolve()
        name = path.stem
        if name == BASE or paths.get(name, path) != path:
            raise LabError(f"{path}: the name '{name}' is taken in this study. Rename the file.")
        if name in paths and name not in schemes:
            raise LabError(f"{path}: start_from leads back to this scheme. Remove one start_from.")
        if name not in paths:
            paths[name], scheme = path, _read_scheme(path)
            parent = scheme.start_from and add(known.get(scheme.start_from, scheme.start_from))
            schemes[name] = scheme.model_copy(update={"start_from": parent})
        return name

    for entry in wanted:
        add(entry)
    return schemes


def describe_definition(definition: object) -> str | None:
    """Say what a stored scheme trains, or return None if its definition is not known."""
    try:
        return OBJECTIVES[definition["objective"]].model_validate(definition).describe()  # type: ignore[index]
    except (LookupError, TypeError, ValueError):
        return None


def _read_scheme(path: Path) -> Scheme:
    content = read_mapping(path)
    objective = content.get("objective")
    if str(objective) not in OBJECTIVES:
        problem = "the key 'objective' is missing" if objective is None else f"objective is {objective!r}"
        raise LabError(f"{path}: {problem}. {suggestion(str(objective), OBJECTIVES)}")
    return validate(OBJECTIVES[str(objective)], content, str(path))
