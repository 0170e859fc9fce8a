"""Checked YAML: what recipes, schemes and task definitions have in common."""

import typing
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from alignment_lab.errors import LabError, suggestion


class Config(BaseModel):
    """A block of YAML in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


S = TypeVar("S", bound=Config)
T = TypeVar("T")


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int | float | Path) else value


Several = Annotated[list[T], BeforeValidator(_as_list)]
"""A list that may also be typed as `a,b` or as its only item."""


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise LabError(f"{source}{line}: {error.problem}. Correct the YAML there.") from error
    except yaml.YAMLError as error:
        raise LabError(f"{source} is not readable as text. Save it as UTF-8.") from error


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        content = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise LabError(f"{path}: {error.strerror}. Check the path.") from error
    if not isinstance(content, dict):
        raise LabError(f"{path} holds no settings. Write one 'key: value' a line.")
    return content


def validate(
    kind: type[S], content: Mapping[str, Any], source: str, names: Mapping[str, str] | None = None
) -> S:
    """Return `content` as `kind`, or raise one error that lists every wrong key.

    `names` has what the user calls a key, where that is not the field's own name.
    """
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(kind, problem, names or {}) for problem in error.errors())
        raise LabError("\n".join(f"{source}: {problem}" for problem in problems)) from error


def _explain(kind: type[Config], problem: Any, names: Mapping[str, str]) -> str:
    # Pydantic's path also holds list indices, and the union member that it tried, such as dict[str,Path].
    key = ".".join(
        names.get(part, part) for part in problem["loc"] if isinstance(part, str) and "[" not in part
    )
    if problem["type"] == "extra_forbidden":
        return f"unknown key '{key}'. {_nearest_key(key, list(_keys(kind)))}"
    if problem["type"] == "missing":
        return f"the key '{key}' is missing. Add it."
    if problem["type"] == "value_error":
        return f"{key + ': ' if key else ''}{problem['ctx']['error']}"
    inner = [known for known in _keys(kind) if known.startswith(f"{key}.")]
    if problem["type"] == "model_type" and inner:
        return f"{key} is a block of keys, not {problem['input']!r}. Set one such as '{inner[0]}'."
    return f"{key} is {problem['input']!r}. {problem['msg']}."


def _nearest_key(key: str, known: list[str]) -> str:
    block, _, leaf = key.rpartition(".")
    misplaced = [name for name in known if name.rpartition(".")[2] == leaf]
    if misplaced:
        return f"Did you mean '{min(misplaced, key=lambda name: (not name.startswith(block), len(name)))}'?"
    siblings = [name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == block]
    return suggestion(leaf, siblings).replace("mean '", f"mean '{block}." if block else "mean '")


def _keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    """Every dotted key below a type."""
    if isinstance(annotation, type) and issubclass(annotation, Config):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _keys(field.annotation, f"{prefix}{name}.")
    for argument in typing.get_args(annotation):
        yield from _keys(argument, prefix)
