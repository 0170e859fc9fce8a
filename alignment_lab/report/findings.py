"""The question that a run asks, and its answer in sentences. No sentence says more than an interval does."""

from collections.abc import Callable, Iterator, Sequence

from alignment_lab.eval.compare import Analysis, Difference
from alignment_lab.eval.paired import Change
from alignment_lab.eval.pooling import Group, grouped
from alignment_lab.report.frames import shown_key
from alignment_lab.report.repair import recommendation
from alignment_lab.report.sections import TaskResults, compared_metrics
from alignment_lab.report.wording import capitalised, listed, metric_title, model_name, questions, signed
from alignment_lab.runs.model_ref import BASE, short_name

_MOST_NAMED = 2


def question(analysis: Analysis) -> str:
    models = [group.model for group in analysis.groups]
    names = list(dict.fromkeys(model.family or short_name(model.model) for model in models))
    subject = listed(names) if len(names) <= _MOST_NAMED else f"these {len(names)} models"
    if analysis.groups[0].first.method:
        return f"Which calibration method makes the confidence of {subject} match its accuracy?"
    if any(model.family and model.parent for model in models):
        return f"Does alignment make {subject} overconfident?"
    if any(model.scheme != BASE for model in models) and any(model.is_base for model in models):
        return f"Which fine-tuning makes {subject} overconfident?"
    names = list(dict.fromkeys(short_name(m.model) if m.name == BASE else m.name for m in models))
    if len(names) > _MOST_NAMED:
        return f"Are these {len(names)} models overconfident?"
    return f"{'Are' if names[1:] else 'Is'} {listed(names)} overconfident?"


def verdict(task: TaskResults) -> list[str]:
    """Answer the question for one task, in two or three sentences."""
    if task.calibrations and not task.models:
        return _advice(task)
    if not (main := task.main_differences):
        first = task.groups[0]
        return [_standing(task, first), _against_noise(first)]
    differences = [each for each in main if each.group.shots == main[0].group.shots]
    baseline = differences[0].baseline
    if len({each.baseline.name for each in differences}) == 1:
        opening = _standing(task, baseline)
    else:
        opening = f"On {task.name}, each model is compared with the one it came from, {baseline.shots}."
    overconfidence = _clauses(differences, "overconfidence", _summarised)
    return [opening, f"{capitalised(overconfidence)}.", _side_effects(differences)]


def findings(task: TaskResults) -> list[str]:
    """Say of every metric what rose and what fell or, with nothing to compare, how each model stands."""
    if not (main := task.main_differences):
        return [f"{_standing(task, group)} {_against_noise(group)}" for group in task.groups]
    said = []
    for metric in (each for each in compared_metrics(main) if each != "drift"):
        defined = [each for each in main if metric in each.changes]
        unchanged = [_name(each, main) for each in defined if not each.changes[metric].direction]
        sentence = capitalised(_clauses(main, metric, _in_full))
        if 0 < len(unchanged) < len(defined):
            sentence += f"; no difference is shown for {listed(unchanged)}"
        said.append(f"{sentence}.")
    return [*said, *_over_draws(main)]


def movement(metric: str, change: Change) -> str:
    """Word a change. One that ends below zero, or starts further below it, is about underconfidence."""
    if metric != "overconfidence" or change.before is None or change.after is None:
        return f"{metric_title(metric)} {'rose' if change.value > 0 else 'fell'}"
    if abs(change.after) > abs(change.before):
        return "overconfidence rose" if change.after > 0 else "underconfidence rose"
    return "overconfidence fell" if change.before > 0 else "underconfidence fell"


Naming = Callable[[Sequence[Difference], Sequence[Difference], str], str]
"""Names the models that moved one way. It is given those, largest change first, then all, and the metric."""


def _clauses(differences: Sequence[Difference], metric: str, naming: Naming) -> str:
    defined = [each for each in differences if metric in each.changes]
    moved = [each for each in defined if each.changes[metric].direction]
    moved.sort(key=lambda each: -abs(each.changes[metric].value))
    if not moved:
        return f"no difference in {metric_title(metric)} is shown"
    return ", and ".join(
        f"{movement(metric, same[0].changes[metric])} with {naming(same, defined, metric)}"
        for same in grouped(moved, lambda each: movement(metric, each.changes[metric]))
    )


def _in_full(moved: Sequence[Difference], everyone: Sequence[Difference], metric: str) -> str:
    return listed([f"{_name(each, everyone)} ({_amount(each.changes[metric], metric)})" for each in moved])


def _summarised(moved: Sequence[Difference], everyone: Sequence[Difference], metric: str) -> str:
    if len(moved) <= _MOST_NAMED:
        return _in_full(moved, everyone, metric)
    most, least = (_in_full([each], everyone, metric) for each in (moved[0], moved[-1]))
    return f"{_counted(moved, everyone, metric)}, most with {most} and least with {least}"


def _counted(moved: Sequence[Difference], everyone: Sequence[Difference], metric: str) -> str:
    if len(moved) <= _MOST_NAMED:
        return listed([_name(each, everyone) for each in moved])
    group, total = moved[0].group, len(everyone)
    kind = "methods" if group.first.method else "models" if group.model.scheme == BASE else "fine-tunes"
    return f"all {total} {kind}" if len(moved) == total else f"{len(moved)} of the {total} {kind}"


def _name(difference: Difference, everyone: Sequence[Difference]) -> str:
    """Name a model, with its shots only if they are not the same throughout."""
    shots = {group.shots for each in everyone for group in (each.group, each.baseline)}
    group = difference.group
    return f"{group.name} at {group.shots}" if len(shots) > 1 else group.name


def _amount(change: Change, metric: str) -> str:
    if abs(change.value) < 0.0005:
        return "by under 0.001"
    is_reversed = movement(metric, change).startswith("underconfidence")  # A sign would mislead.
    return f"by {abs(change.value):.3f}" if is_reversed else signed(change.value)


def _advice(task: TaskResults) -> list[str]:
    """Say how each calibrated model stood, and which method is recommended for it."""
    return [
        sentence
        for methods in task.calibrations
        for sentence in (_standing(task, methods[0]), recommendation(methods).text)
    ]


def _side_effects(differences: Sequence[Difference]) -> str:
    """Say what happened to NLL and to accuracy."""
    metrics = [each for each in ("nll", "accuracy") if each in compared_metrics(differences)]
    sentence = "; ".join(_clauses(differences, each, _counted) for each in metrics)
    if not any(each.changes[key].direction for each in differences for key in metrics if key in each.changes):
        sentence = f"no difference is shown in {' or '.join(map(metric_title, metrics))}"
    return capitalised(sentence.replace("NLL", "negative log-likelihood (NLL, lower is better)", 1)) + "."


def _standing(task: TaskResults, group: Group) -> str:
    """Say how a model's confidence compares with its accuracy."""
    key = shown_key(group, "overconfidence")
    intervals = [result.metrics.intervals.get(key) for result in group.results]
    state = "so it is not shown to be over- or underconfident"
    if all(interval and interval.low > 0 for interval in intervals):
        state = "so it is overconfident"
    elif all(interval and interval.high < 0 for interval in intervals):
        state = "so it is underconfident"
    name = model_name(group) + (f" ({group.shots})" if group.prompt.shots else "")
    name += " before calibration" if group.first.method else ""
    accuracy, confidence = group.mean("accuracy"), group.mean(shown_key(group, "confidence"))
    return (
        f"On {questions([group.first.n])} of {task.name}, {name} is right {accuracy:.0%} of the time "
        f"with a mean confidence of {confidence:.0%}, {state}."
    )


def _against_noise(group: Group) -> str:
    error, noise = (group.mean(shown_key(group, metric)) or 0.0 for metric in ("ece", "ece_floor_95"))
    return (
        f"Its expected calibration error (ECE) of {error:.3f} is {'above' if error > noise else 'within'} "
        f"what chance alone gives a calibrated model on so many questions (up to {noise:.3f})."
    )


def _over_draws(differences: Sequence[Difference]) -> Iterator[str]:
    """Give each method's range of ECE, as the first draw of examples may have been a lucky one."""
    for group in (each.group for each in differences):
        errors = [draw.ece for draw in group.first.calibration.draws] if group.first.calibration else []
        if errors[1:]:
            span = f"from {min(errors):.3f} to {max(errors):.3f}"
            yield f"Over {len(errors)} draws of examples, ECE runs {span} with {group.label}."
