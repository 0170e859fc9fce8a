"""Which results are repeats of one experiment, and how those that are not get different names."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from statistics import fmean, stdev
from typing import TypeVar

from pydantic import JsonValue

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.eval.results import Result
from alignment_lab.hashing import digest
from alignment_lab.runs.fingerprint import Diff, Fingerprint
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.training_record import OF_ONE_SEED

T = TypeVar("T")
TaskKey = tuple[str, str, str]
"""A task's name, with the format and the style of its prompts. Each gets a table of its own."""

_RECIPE_KEYS = ("style", "data.", "lora.", "train.", "step")
_OF_THE_PROMPTS = ("prompts", "demonstrations", "subjects")


@dataclass(frozen=True, eq=False)
class Group:
    """One line of a table: the results of one model on one task, for each seed and draw of demonstrations."""

    results: Sequence[Result]

    @property
    def first(self) -> Result:
        return self.results[0]

    @property
    def model(self) -> ModelRef:
        return self.first.model

    @property
    def prompt(self) -> PromptConfig:
        return self.first.prompt

    @property
    def task_key(self) -> TaskKey:
        return task_key(self.first)

    @property
    def name(self) -> str:
        """The model's name or, in a calibration, the method's."""
        method = self.first.method
        if not method:
            return self.model.name
        scale = {key: value for key, value in self.model.variant.items() if key == "adapter_scale"}
        return replace(self.model, alias=method, family=None, variant=scale).name

    @property
    def shots(self) -> str:
        """Such as `0-shot`, or `5-shot borrowed` if the demonstrations are from another task."""
        return f"{self.prompt.shots}-shot" + ("" if self.prompt.demonstrations == "own" else " borrowed")

    @property
    def label(self) -> str:
        """The name, with the shots if there are any."""
        return self.full_label if self.prompt.shots else self.name

    @property
    def full_label(self) -> str:
        return f"{self.name}, {self.shots}"

    @property
    def seeds(self) -> list[int]:
        return sorted({result.model.seed for result in self.results if result.model.seed is not None})

    @property
    def draws(self) -> list[int]:
        return sorted({result.prompt.draw for result in self.results})

    @property
    def steps(self) -> str:
        """The step, or a range such as `8-12` if the seeds stopped at different steps."""
        steps = sorted({result.model.step for result in self.results if result.model.step is not None})
        return "-".join(str(step) for step in dict.fromkeys(steps[:1] + steps[-1:]))

    def mean(self, metric: str) -> float | None:
        values = self._values(metric)
        return fmean(values) if values else None

    def spread(self, metric: str) -> float | None:
        """The sample standard deviation over the results."""
        values = self._values(metric)
        return stdev(values) if len(values) > 1 else None

    def _values(self, metric: str) -> list[float]:
        return [value for result in self.results if (value := result.metrics[metric]) is not None]


def task_key(result: Result) -> TaskKey:
    return result.task, result.prompt.format, result.prompt.style


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items that share a key, in the order in which each key first appears."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def pool(results: Iterable[Result]) -> list[Group]:
    """Gather the seeds and draws of each model. The results must have been through `named_apart`."""
    return [Group(same) for same in grouped(results, lambda r: (task_key(r), Group([r]).full_label))]


def named_apart(results: Sequence[Result]) -> tuple[list[Result], list[str]]:
    """Name the results so that two share a name only if they may be pooled, and say what kept others apart.

    The same scores count once, however many runs hold them.
    """
    results = _with_differing_keys(results)
    copies = grouped(results, lambda r: (r.model.step, r.final, _content(r)))
    results = [
        replace(same[0], also_in=tuple(r.file.run for r in same[1:])) if same[1:] else same[0]
        for same in copies
    ]
    notes: list[str] = []
    runs = _run_names(results)
    ways: list[Callable[[Result], Mapping[str, JsonValue]]] = [
        lambda result: {"run": runs[result.file.run]},
        lambda result: {"seed": result.model.seed, "draw": result.prompt.draw},
    ]
    for tags_of in ways:
        clashes = {}
        for same in grouped(results, _name_in_task):
            if diff := _first_conflict([result for result in same if result.final]):
                clashes[_name_in_task(same[0])] = diff
                name = same[0].model.name
                notes.append(
                    f"{same[0].task}: the results of {name} differ in {diff.names()}, and are kept apart."
                )
        results = [_tagged(r, tags_of(r)) if _name_in_task(r) in clashes else r for r in results]
    return results, list(dict.fromkeys(notes))


def conflict(one: Result, other: Result) -> Diff:
    """What keeps two results of one name from being further seeds, draws or settings of one experiment."""
    ours, theirs = (each.fingerprint | each.model.training for each in (one, other))
    free: list[str] = []
    if one.model.seed != other.model.seed:
        if "scheme" not in ours or "scheme" not in theirs:
            return Diff({"what is known of their training": (None, None)})
        if not one.runs & other.runs and (_has_unknown_words(ours) or _has_unknown_words(theirs)):
            return Diff({"what is known of their word lists": (None, None)})
        if (
            "step" in ours or "step" in theirs
        ):  # A study's seeds may stop at different steps, but not `eval`'s.
            ours, theirs = (
                ours | Fingerprint({"step": one.model.step}),
                theirs | Fingerprint({"step": other.model.step}),
            )
        free += ["adapter", *OF_ONE_SEED]
    if one.prompt.draw != other.prompt.draw:
        free.append("prompts")
    if replace(one.prompt, draw=0) != replace(other.prompt, draw=0):
        free += ["questions", *_OF_THE_PROMPTS]
    diff = ours.without(*free).diff(theirs)
    if not diff and (one.model.seed, one.prompt, one.method) == (
        other.model.seed,
        other.prompt,
        other.method,
    ):
        return Diff({"their scores" if one.method is None else "their fits": (None, None)})
    return diff


def _has_unknown_words(fingerprint: Fingerprint) -> bool:
    """Format 1 named a user's word list and wordings, and kept no digest of them."""
    return "word list" not in fingerprint and any(
        fingerprint.only("data.words", "data.templates").parts.values()
    )


def _first_conflict(results: Sequence[Result]) -> Diff | None:
    return next(filter(None, (conflict(*pair) for pair in combinations(results, 2))), None)


def _name_in_task(result: Result) -> Hashable:
    """A calibration's methods are named together, and apart from the model that they calibrate."""
    scale = str(result.model.variant.get("adapter_scale"))
    return task_key(result), (None, scale) if result.calibration else result.model.name


def _content(result: Result) -> Hashable:
    """A file's name holds a digest of the weights, the precision, the adapter and the prompts."""
    model = replace(result.model, alias=None)
    return model.label, Path(result.file.name).name, result.calibration and (result.method, result.file.run)


def _with_differing_keys(results: Sequence[Result]) -> list[Result]:
    """Treat each recipe key in which the runs differ as if it had been swept."""
    if len({result.file.run for result in results}) == 1:
        return list(results)
    tags: dict[Result, dict[str, JsonValue]] = defaultdict(dict)

    def tag(same: Sequence[Result], keys_of: Callable[[Result], Fingerprint]) -> None:
        keys = {result: keys_of(result) for result in same}
        for name in sorted({name for each in keys.values() for name in each.parts}):
            having = [result for result in same if name in keys[result]]
            if len({digest(keys[result][name]) for result in having}) > 1:
                for result in having:
                    tags[result][name] = keys[result][name]

    models = [result for result in results if not result.model.family and not result.calibration]
    unnamed = [result for result in models if not result.model.alias]
    if len({result.fingerprint["weights"] for result in unnamed}) > 1:
        tag(unnamed, lambda result: Fingerprint({"model.name": result.model.model}))
    for same in grouped((r for r in models if r.model.alias), lambda result: result.model.alias):
        if len({result.fingerprint["weights"] for result in same}) > 1:
            tag(same, lambda result: Fingerprint({"model.name": result.model.model}))
    tag(models, lambda result: Fingerprint({"model.precision": result.fingerprint["precision"]}))
    for same in grouped(models, lambda result: result.model.scheme):
        tag(same, _recipe_keys)
    return [_tagged(result, tags[result]) if tags[result] else result for result in results]


def _recipe_keys(result: Result) -> Fingerprint:
    training = result.model.training
    return training.only(*(name for name in training.parts if name.startswith(_RECIPE_KEYS)))


def _tagged(result: Result, tags: Mapping[str, JsonValue]) -> Result:
    model = result.model
    return replace(result, model=replace(model, tags={**model.tags, **tags}))


def _run_names(results: Sequence[Result]) -> dict[Path, str]:
    """Each run's folder, or its path as typed where two folders have one name."""
    names = {result.file.run: result.file.run.resolve().name for result in results}
    repeated = {name for name in names.values() if list(names.values()).count(name) > 1}
    return {run: str(run) if name in repeated else name for run, name in names.items()}
