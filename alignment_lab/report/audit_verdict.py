"""An audit's answers in sentences. No sentence says more than an interval does."""

from collections.abc import Iterator, Sequence

from alignment_lab.audits.power import (
    MOST_QUESTIONS,
    is_undecided,
    questions_needed,
    size_to_show,
)
from alignment_lab.audits.shifts import NO_DRIFT, History, Removal, Shift
from alignment_lab.eval.paired import Change, Pair, paired_changes
from alignment_lab.report.findings import movement
from alignment_lab.report.wording import capitalised, listed, metric_title, questions, signed

SMALLEST_DRIFT = 0.01
"""In nats. Dividing a typical model's logits by 1.2 moves its answers about this far."""
_MOST = 0.5


def verdict(history: History) -> list[str]:
    """Return a paragraph for each question that an audit asks."""
    final = history.final
    if _is_unchanged(final):
        return [
            f"Nothing changed: on {questions([final.n])}, the fine-tune gives the same probabilities as "
            "the starting model, and T = 1."
        ]
    paragraphs = [
        _calibration(history),
        _side_effects(history),
        _too_few(history),
        _format_or_answers(history),
        _temperature(final),
        _location(history.removals),
    ]
    return [" ".join(sentences) for each in paragraphs if (sentences := list(each))]


def leading_metric(history: History) -> str:
    return "overconfidence" if history.labelled else "confidence"


def format_metric(history: History) -> str:
    """The `bare` format has no identifier, so there the letters' mass shows the preference of format."""
    return "format_prob" if "format_prob" in history.final.changes else "letter_mass"


def answers_moved(final: Shift) -> bool:
    return (final.changes["drift"].low or 0.0) > SMALLEST_DRIFT or bool(_sharpening(final).direction)


def share_explained(final: Shift) -> float:
    """The share of the drift that one temperature removes."""
    return max(1 - final.drift_after_temperature / final.drift, 0.0) if final.drift >= NO_DRIFT else 0.0


def _is_unchanged(final: Shift) -> bool:
    return final.drift < NO_DRIFT and all(abs(change.value) < 1e-6 for change in final.changes.values())


def _calibration(history: History) -> Iterator[str]:
    metric = leading_metric(history)
    change = history.final.changes[metric]
    shown = capitalised(movement(metric, change)) if change.direction else f"No change in {metric} is shown"
    if history.labelled:
        span = f"from {signed(change.before or 0.0)} to {signed(change.after or 0.0)}"
        yield f"{shown}: confidence minus accuracy went {span}, a change of {_amount(change)}."
    else:
        yield f"{shown}: it went {_span(change)}, a change of {_amount(change)}."
    if change.direction:
        yield from _onset(history, metric)
    if not history.labelled:
        yield "These questions have no answers, so nothing here says whether that confidence is deserved."
    elif change.direction:
        yield from _standing(history.final)


def _standing(final: Shift) -> Iterator[str]:
    """A rise is no fault in a model that started underconfident, so say where it ended."""
    interval = final.result.metrics.intervals.get("overconfidence")
    if interval and interval.low > 0:
        yield "The tuned model is overconfident."
    elif interval and interval.high < 0:
        yield "The tuned model is underconfident."
    else:
        yield "The tuned model itself is not shown to be over- or underconfident."


def _onset(history: History, metric: str) -> Iterator[str]:
    since, before = history.shown_since(metric)
    if before is None and since is not history.final:
        yield f"The change is there from step {since.step} on, the first checkpoint that was scored."
    elif before is not None:
        change = before.changes[metric]
        when = f"from step {since.step} on" if since is not history.final else f"at step {since.step} only"
        doubt = ", so it may have begun earlier" if is_undecided(change) else ""
        yield (
            f"The change is shown {when}. At step {before.step} it was {_amount(change)} "
            f"on {questions([before.n])}{doubt}."
        )


def _side_effects(history: History) -> Iterator[str]:
    changes = history.final.changes
    metrics = [each for each in ("accuracy", "nll", "ece") if each in changes]
    for metric in (each for each in metrics if changes[each].direction):
        moved = capitalised(movement(metric, changes[metric]))
        yield f"{moved} {_span(changes[metric])}, by {_amount(changes[metric])}{_since(history, metric)}."
    if others := [each for each in metrics if not changes[each].direction]:
        amounts = [f"{metric_title(each)} ({_amount(changes[each])})" for each in others]
        yield f"{capitalised(listed(amounts))} {'are' if others[1:] else 'is'} not shown to have changed."


def shown_metrics(history: History) -> list[str]:
    metrics = (leading_metric(history), "accuracy", "nll", "ece", format_metric(history))
    return [metric for metric in metrics if metric in history.final.changes]


def _too_few(history: History) -> Iterator[str]:
    final = history.final
    needs: list[str] = []
    for metric in (each for each in shown_metrics(history) if is_undecided(final.changes[each])):
        change = final.changes[metric]
        count = questions_needed(final.pair, metric, change)
        number = f"about {count:,}" if count else f"over {MOST_QUESTIONS:,}"
        unit = "" if needs else " questions"
        needs.append(f"{number}{unit} for {size_to_show(change):.2f} in {metric_title(metric)}")
    if needs:
        yield f"{questions([final.n])} {'are' if final.n > 1 else 'is'} too few to rule out a change."
        yield f"Showing one would take {listed(needs)}."


def _format_or_answers(history: History) -> Iterator[str]:
    """Split the change as the paper does: the preference for the format, and the choice within it."""
    final, metric = history.final, format_metric(history)
    of_format, sharpening, drift = final.changes[metric], _sharpening(final), final.changes["drift"]
    yield {
        (True, True): "Both the format and the answers changed.",
        (True, False): "The format changed, and the answers are not shown to have.",
        (False, True): "The answers changed, and the format is not shown to have.",
        (False, False): "Neither the format nor the answers are shown to have changed.",
    }[bool(of_format.direction), answers_moved(final)]
    since = _since(history, metric) if of_format.direction else ""
    yield f"The {metric_title(metric)} went {_span(of_format)}, by {_amount(of_format)}{since}."
    yield (
        f"Among the letters alone, confidence went {_span(sharpening)}, and the probabilities drifted by "
        f"{drift.value:.3f} nats" + ("." if drift.low is None else f" [{drift.low:.3f}, {drift.high:.3f}].")
    )


def _temperature(final: Shift) -> Iterator[str]:
    if final.drift < NO_DRIFT:
        yield "There is no drift for a temperature to explain."
        return
    yield (
        f"One temperature, T = {final.fit.temperature:.2f}, explains {share_explained(final):.0%} of the "
        f"drift and leaves {final.drift_after_temperature:.3f} nats."
    )
    if final.fit.caution:
        yield f"Do not rely on that T: {final.fit.caution}."


def _location(removals: Sequence[Removal]) -> Iterator[str]:
    shares = {each.reverted.result.model.reverted: each.share for each in removals}
    known = {part: share for part, share in shares.items() if part and share}
    if not known:
        return
    layers = [part for part in known if part.modules == "all"]
    kinds = [part for part in known if part.modules != "all"]
    # Of parts that remove about as much, the smallest says most.
    most = max((known[part].value for part in layers), default=0.0)
    nearly = (part for part in layers if known[part].value >= most - 0.01)
    best = min(nearly, key=lambda part: (len(part.layers), -known[part].value), default=None)
    if best:
        yield (
            f"Putting back the start's weights in {best} removes {_percent(known[best])} of the drift, "
            "and no other group of layers that was tried is seen to remove more."
        )
    if kinds:
        names = {"attention": "all the attention", "mlp": "all the MLPs"}
        removed = (f"{names[part.modules]} removes {_percent(known[part])}" for part in kinds)
        yield f"Putting back {', and '.join(removed)}."
    if all(share.value < _MOST for share in known.values()):
        yield "No part carries most of it: it is spread out, or lies before or after the layers."
    yield "The parts act on one another, so their shares need not add up."


def _sharpening(final: Shift) -> Change:
    """The change in confidence among the letters alone, which the paper calls answer uncertainty."""
    pair = final.pair
    return paired_changes([Pair(pair.before.normalized(), pair.after.normalized())])["confidence"]


def _since(history: History, metric: str) -> str:
    since, before = history.shown_since(metric)
    doubt = " (it may have begun earlier)" if before and is_undecided(before.changes[metric]) else ""
    if since is history.final:
        return f", first shown at step {since.step}{doubt}" if before else ""
    return f", shown from step {since.step} on{doubt}"


def _span(change: Change) -> str:
    return f"from {change.before:.3f} to {change.after:.3f}"


def _amount(change: Change) -> str:
    if change.low is None or change.high is None:
        return signed(change.value)
    return f"{signed(change.value)} [{signed(change.low)}, {signed(change.high)}]"


def _percent(share: Change) -> str:
    interval = "" if share.low is None else f" [{share.low:z.0%}, {share.high:z.0%}]"
    return f"{share.value:z.0%}{interval}"
