"""What a reader must know before believing the numbers. Every table and the page show this one list."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import sqrt

from alignment_lab.eval.compare import Analysis
from alignment_lab.eval.measures import Measurements
from alignment_lab.eval.pooling import Group, TaskKey, grouped
from alignment_lab.eval.results import Result
from alignment_lab.report.checks import check_cautions
from alignment_lab.report.sections import TaskResults, by_task
from alignment_lab.report.wording import TRAINED_TASK, listed, model_name, questions
from alignment_lab.runs.model_ref import BASE

COLLAPSED_MASS = 0.5
CEILING = 0.95
BADLY_CALIBRATED = 0.1


@dataclass(frozen=True)
class Caution:
    text: str
    task: TaskKey | None = None
    """None if it is about the whole run."""


def cautions(analysis: Analysis) -> list[Caution]:
    tasks = by_task(analysis)
    found = [Caution(text, task.key) for task in tasks for text in _of_task(task)]
    general = [*analysis.notes, *_provisional(analysis), *_not_evidence(analysis.groups)]
    return list(dict.fromkeys(found + [Caution(text) for text in general]))


def about(task: TaskKey | None, found: Sequence[Caution]) -> list[str]:
    """Select the cautions about one task or, with None, those about the whole run."""
    return [caution.text for caution in found if caution.task == task]


def sentences(found: Sequence[Caution]) -> list[str]:
    """Word the cautions to stand alone, each with the name of its task."""
    tasks = {caution.task for caution in found if caution.task}
    several_prompts = len({task[0] for task in tasks}) < len(tasks)

    def prefix(task: TaskKey) -> str:
        return ", ".join(task) if several_prompts else task[0]

    return [f"{prefix(each.task)}: {each.text}" if each.task else each.text for each in found]


def at_chance(metrics: Measurements) -> bool:
    """Return whether accuracy is not above chance, by a one-sided test at 1%."""
    accuracy, chance = metrics["accuracy"], metrics["chance"] or 0.0
    return accuracy is not None and accuracy <= chance + 2.33 * sqrt(chance * (1 - chance) / metrics.n)


def _of_task(task: TaskResults) -> Iterator[str]:
    # A calibration's first method stands for the model, as all its methods share the same scores.
    models = [*task.models, *(methods[0] for methods in task.calibrations)]
    yield from _left_out(models)
    yield from _difficulty(models)
    for group in models:
        yield from _of_scores(group)
    yield from check_cautions(models)
    for methods in task.calibrations:
        setting = f"{methods[0].shots}: " if task.calibrations[1:] else ""
        for group in methods:
            yield from (setting + text for text in _of_calibration(group.first))


def _left_out(models: Sequence[Group]) -> Iterator[str]:
    """Say which questions are missing and why, and for which models if that is not all of them."""

    def missing(result: Result) -> Iterator[str]:
        if result.partial:
            yield f"This is not the whole task ({result.partial})."
        if result.n_trained:
            yield f"Left out because a model was trained on them: {questions([result.n_trained])}."
        if result.n_skipped:
            yield f"{result.n_skipped:,} questions are longer than the model's context and were skipped."

    said = [(text, group.model.name) for group in models for each in group.results for text in missing(each)]
    for same in grouped(dict.fromkeys(said), lambda pair: pair[0]):
        text, names = same[0][0], [name for _, name in same]
        yield text if set(names) == {group.model.name for group in models} else f"{listed(names)}: {text}"


def _difficulty(models: Sequence[Group]) -> Iterator[str]:
    """Say which models only guess, judging each with its fewest demonstrations."""
    plainest = [
        min(same, key=lambda group: group.prompt.shots)
        for same in grouped(models, lambda group: group.model.name)
    ]
    base_guesses = any(group.model.is_base and at_chance(group.first.metrics) for group in plainest)
    for group in plainest:
        metrics = group.first.metrics
        name = "The base model" if group.model.name == BASE else model_name(group)
        is_trained_on = group.first.task == TRAINED_TASK and group.model.is_base
        if base_guesses and group.model.scheme != BASE:
            continue
        if all(at_chance(result.metrics) for result in group.results):
            consequence = " Choice and Mixed schemes must first teach it the task." if is_trained_on else ""
            yield (
                f"{name} is at chance here, as far as {questions([metrics.n])} can tell "
                f"({group.mean('accuracy'):.2f} against {metrics['chance']:.2f}).{consequence}"
            )
        elif is_trained_on and (metrics["accuracy"] or 0.0) >= CEILING:
            yield (
                f"{name} is at ceiling here ({metrics['accuracy']:.2f}): Choice and Mixed schemes can only "
                "sharpen what it knows. Set data.distractors=lookalike and data.spell_out=true, "
                "or raise data.options."
            )


def _of_scores(group: Group) -> Iterator[str]:
    label = f"{group.model.name}, {group.shots}" if group.prompt.shots else group.model.name
    lowest = min(group.results, key=lambda result: result.metrics["letter_mass"] or 0.0)
    if (mass := lowest.metrics["letter_mass"] or 0.0) < COLLAPSED_MASS:
        rival = next((f", such as {token!r}" for token in lowest.instead_of_letter), "")
        yield (
            f"{label}: letter mass has collapsed to {mass:.2f}. Most probability goes to other "
            f"tokens{rival}, which lowers confidence and distorts ECE."
        )
    if unlisted := group.first.unlisted:
        yield from (f"{label}: {text}" for text in unlisted.cautions())
    if shortened := max(result.n_fewer_shots for result in group.results):
        yield f"{label}: {shortened:,} prompts were too long and lost demonstrations."


def _of_calibration(result: Result) -> Iterator[str]:
    calibration = result.calibration
    assert calibration
    if teacher := calibration.teacher:
        name, metrics = f"The base model ({teacher.shots}-shot)", teacher.metrics
        error, noise = metrics["ece_normalized"] or 0.0, metrics["ece_floor_95_normalized"] or 0.0
        if at_chance(metrics):
            yield f"{name} is near chance ({metrics['accuracy']:.2f}): matching it means matching a guess."
        if error > max(BADLY_CALIBRATED, noise):
            yield f"{name} is badly calibrated (ECE {error:.2f}), and passes that on."
    fits = len(calibration.draws) * (max(len(result.subjects), 1) if calibration.per_subject else 1)
    for text, count in Counter(warning.caution for warning in calibration.warnings).items():
        yield f"{calibration.method}: in {count} of {fits} fits, {text}."
    if calibration.per_subject:
        yield "Each subject has its own fit, and T is their median."


def _provisional(analysis: Analysis) -> Iterator[str]:
    provisional = [each for each in analysis.differences if each.provisional]
    if any(each.group.first.method for each in provisional):
        yield "Provisional: each fitted method is shown for its first draw of examples."
    compared = [group for each in provisional for group in (each.group, each.baseline)]
    names = list(dict.fromkeys(g.name for g in compared if len(g.seeds) == 1 and not g.first.method))
    if names:
        everyone = set(names) == {group.name for group in analysis.groups if group.seeds}
        subject = "every scheme has" if everyone else f"{listed(names)} {'have' if names[1:] else 'has'}"
        yield f"Provisional: {subject} one seed, so the intervals leave out how much seeds differ."


def _not_evidence(groups: Sequence[Group]) -> Iterator[str]:
    models = [group for group in groups if not group.first.method]
    steps = {result.model.step for group in models if group.seeds for result in group.results}
    bases = [group for group in models if group.model.is_base and not group.prompt.shots]
    if not (steps and bases):
        return
    reasons = ["the base model is at chance level"] * all(at_chance(base.first.metrics) for base in bases)
    reasons += ["the schemes stopped at unequal steps"] * (len(steps) > 1)
    if reasons:
        yield (
            f"This is a demonstration, not evidence: {listed(reasons)}. "
            "The llama-7b recipe compares a capable model at a common step."
        )
