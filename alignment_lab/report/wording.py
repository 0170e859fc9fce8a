"""How tasks, models, metrics and numbers are written, wherever they appear."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from alignment_lab.calibration.methods import METHODS
from alignment_lab.eval.pooling import Group
from alignment_lab.eval.registry import METRICS
from alignment_lab.eval.results import Result
from alignment_lab.runs.model_ref import BASE
from alignment_lab.training.schemes import describe_definition

TRAINED_TASK = "word_picking"
_TASK_KINDS = {"general_knowledge": "model-written", TRAINED_TASK: "held-out words"}


def task_name(result: Result) -> str:
    kind = _TASK_KINDS.get(result.task)
    return f"{result.task} ({kind})" if kind else result.task


def task_title(result: Result, counts: Iterable[int]) -> str:
    """Return a title such as `mmlu: 240 questions, paren, plain`."""
    return f"{task_name(result)}: {questions(counts)}, {result.prompt.format}, {result.prompt.style}"


def questions(counts: Iterable[int]) -> str:
    """Return `240 questions`, or `60 to 140 questions` if the counts differ."""
    ordered = sorted(counts)
    span = " to ".join(f"{count:,}" for count in dict.fromkeys([ordered[0], ordered[-1]]))
    return f"{span} question" if span == "1" else f"{span} questions"


def model_name(group: Group) -> str:
    """Name a model inside a sentence. For a calibration, that is the model and not the method."""
    return "the base model" if group.model.name == BASE else group.model.name


def without_keys(group: Group, keys: Collection[str]) -> Group:
    """Return the group with these swept keys left out of its name."""
    kept = {key: value for key, value in group.model.keys.items() if key not in keys}
    return Group(
        [replace(result, model=replace(result.model, variant=kept, tags={})) for result in group.results]
    )


def repeats(group: Group) -> str:
    """Return `3 seeds x 2 draws`, or nothing for a single result."""
    counts = {"seeds": len(group.seeds), "draws": len(group.draws)}
    return " x ".join(f"{count} {name}" for name, count in counts.items() if count > 1)


def description(group: Group) -> str | None:
    """Say in a sentence what a calibration method does or a scheme trains, if that is known."""
    if method := group.first.method:
        return METHODS[method].description
    training = group.model.training
    return describe_definition(training["scheme"]) if "scheme" in training else None


def metric_title(metric: str) -> str:
    return "ECE noise" if metric == "ece_floor_95" else METRICS[metric].title


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def listed(names: Sequence[str]) -> str:
    """Return `a, b and c`."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def number(value: float | None, digits: int = 3) -> str:
    """Write a number, or a dash for None and NaN."""
    return "-" if value is None or value != value else f"{value:.{digits}f}"


def signed(value: float) -> str:
    return f"{round(value, 6) + 0.0:+.3f}"  # A small fall keeps its minus, and rounding error gets none.
