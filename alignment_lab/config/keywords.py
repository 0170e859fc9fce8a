"""A function's keywords as checked configs, and as the command that would repeat the call."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from alignment_lab.config.recipe import EvalConfig, ModelConfig, task_name
from alignment_lab.config.schema import Config, validate
from alignment_lab.errors import LabError

C = TypeVar("C", bound=Config)
T = TypeVar("T")

OneOrMore: TypeAlias = T | Sequence[T]
PathLike = str | Path

_EVAL_KEYWORDS = {"tasks": "task", "base_shots": "shots", "formats": "format", "styles": "style"}
_FLAGS = {"columns": "column", "methods": "method", "subjects": "subject"}
_NO_FLAG = ("out", "samples", "tokenizer", "word_picking")


def config_of(
    kind: type[C], keywords: Mapping[str, Any], command: str, names: Mapping[str, str] | None = None
) -> C:
    """Check the keywords that `kind` has a field for. `names` has the keywords of another name."""
    names = names or {}
    given = {field: keywords.get(names.get(field, field)) for field in kind.model_fields}
    return validate(
        kind, {field: value for field, value in given.items() if value is not None}, command, names
    )


def model_config(name: PathLike, keywords: Mapping[str, Any], command: str) -> ModelConfig:
    return config_of(ModelConfig, {**keywords, "model": name}, command, {"name": "model"})


def eval_config(tasks: OneOrMore[PathLike], keywords: Mapping[str, Any], command: str) -> EvalConfig:
    """A single task is not split at commas as other options are, since a path may hold one."""
    tasks = [tasks] if isinstance(tasks, str | Path) else tasks
    if not isinstance(tasks, Sequence) or not all(isinstance(task, str | Path) for task in tasks):
        raise LabError(f"{command}: task must be a name, a file, a list of those, or one table of questions.")
    subjects = keywords.get("subjects")
    if subjects is not None and not isinstance(subjects, Mapping):
        subjects = {task_name(task): subjects for task in tasks}
    return config_of(EvalConfig, {**keywords, "task": tasks, "subjects": subjects}, command, _EVAL_KEYWORDS)


def command_line(command: str, function: Callable[..., object], keywords: Mapping[str, Any]) -> str:
    """The shell command that does what `function` does with these keywords."""
    words = ["alignment-lab", command]
    for name, parameter in signature(function).parameters.items():
        value = keywords[name]
        is_default = type(value) is type(parameter.default) and value == parameter.default
        if not is_default and value is not None and name not in _NO_FLAG:
            flag = "--" + _FLAGS.get(name, name).replace("_", "-")
            for each in _values(name, value):
                words += [flag] if each is True else [flag, str(each)]
    return shlex.join(words)


def _values(name: str, value: Any) -> Iterator[object]:
    if name == "columns":
        yield from (f"{ours}={theirs}" for ours, theirs in value.items())
    elif isinstance(value, Mapping):  # by task, as a recipe gives it
        yield from (",".join(each) if isinstance(each, list) else each for each in value.values())
    elif isinstance(value, list | tuple) and not any(isinstance(each, Mapping) for each in value):
        yield from value
    else:
        yield value if isinstance(value, str | Path | int | float) else f"<{type(value).__name__} in memory>"
