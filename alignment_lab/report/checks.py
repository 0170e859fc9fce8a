"""Is the number an artefact? The tables and cautions about the options' order and the written answers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

import pandas as pd

from alignment_lab.eval.checks import OrderCheck, Share, TextCheck
from alignment_lab.eval.crowding import Crowding, crowding
from alignment_lab.eval.measures import Interval
from alignment_lab.eval.pooling import Group
from alignment_lab.report.markup import Table
from alignment_lab.report.wording import listed, metric_title, number

LOW_CONSISTENCY = 0.5
LOW_AGREEMENT = 0.8
_MOST_NAMED = 3
_AVERAGED_METRICS = ("accuracy", "confidence", "ece")
_ORDER_LEGEND = (
    "Order consistency: the share of the rotated questions on which the same option wins in every rotation. "
    "Questions whose options cannot move, as with 'Both A and B', are not rotated."
)
_TEXT_LEGEND = (
    "Text agreement: the share of all questions on which the model writes the answer that was scored."
)


def check_tables(groups: Sequence[Group]) -> Iterator[Table]:
    """Yield a table for each check that was run. Seeds and draws give their mean, with no interval."""
    if rows := {group.label: _order_row(checks) for group in groups if (checks := _orders(group))}:
        title = "With the options rotated, and their probabilities averaged"
        yield Table(title, pd.DataFrame.from_dict(rows, orient="index"))
    if rows := {group.label: _text_row(texts) for group in groups if (texts := _texts(group))}:
        yield Table("With the answer written by the model", pd.DataFrame.from_dict(rows, orient="index"))


def check_legends(groups: Sequence[Group]) -> list[str]:
    return [_ORDER_LEGEND] * any(map(_orders, groups)) + [_TEXT_LEGEND] * any(map(_texts, groups))


def check_cautions(groups: Sequence[Group]) -> Iterator[str]:
    """Each caution covers all the models that it applies to, so that a study does not repeat it."""
    yield from _crowded(groups)
    consistency = {group: [each.consistency for each in _orders(group)] for group in groups}
    if low := _shown_below(consistency, LOW_CONSISTENCY):
        yield (
            f"{_names([*low])}: the answer depends on the options' order. The same option wins in every "
            f"rotation on {_span(low.values())} of the questions. The averaged metrics favour no letter."
        )
    agreement = {group: [each.agreement for each in _texts(group)] for group in groups}
    if low := _shown_below(agreement, LOW_AGREEMENT):
        yield (
            f"{_names([*low])}: the scored letter is often not what the model writes. They agree on "
            f"{_span(low.values())} of the questions. eval --samples shows the texts."
        )
    if too_long := max((each.n_too_long for group in groups for each in _orders(group)), default=0):
        yield f"Not rotated, as some order of the options is too long for the model: {too_long:,}."


def _crowded(groups: Sequence[Group]) -> Iterator[str]:
    crowded = {group: found for group in groups if (found := _worst_crowding(group))}
    if not crowded:
        return
    worst = max(crowded, key=lambda group: crowded[group].excess)
    found, whose = crowded[worst], f"For {_name(worst)}, " if len(crowded) > 1 else ""
    letters = f"{listed(found.letters)} {'get' if found.letters[1:] else 'gets'}"
    remedy = "" if all(map(_orders, crowded)) else " Check with --rotate (eval.rotate=true in a recipe)."
    yield (
        f"{_names([*crowded])}: predictions crowd onto some letters, so the numbers may reflect the "
        f"options' order. {whose}{letters} {found.predictions:.0%} of the predictions and "
        f"{found.answers:.0%} of the right answers.{remedy}"
    )


def _worst_crowding(group: Group) -> Crowding | None:
    scores = (result.file.hashed.scores for result in group.results)
    found = (crowding(each.predicted, each.answers) for each in scores)
    return max(filter(None, found), key=lambda each: each.excess, default=None)


def _name(group: Group) -> str:
    """A calibration's group stands for its model, and not for its method."""
    return f"{group.model.name}, {group.shots}" if group.prompt.shots else group.model.name


def _names(groups: Sequence[Group]) -> str:
    names = list(dict.fromkeys(map(_name, groups)))
    return "; ".join(names) if len(names) <= _MOST_NAMED else f"{names[0]} and {len(names) - 1} more"


def _span(shares: Iterable[float]) -> str:
    """Return `8%`, or `0% to 12%` if the shares differ."""
    ordered = sorted(shares)
    return " to ".join(dict.fromkeys(f"{share:.0%}" for share in (ordered[0], ordered[-1])))


def _shown_below(shares: Mapping[Group, Sequence[Share]], level: float) -> dict[Group, float]:
    """Return the mean share of each group whose 95% interval lies below `level` for every seed and draw."""
    return {
        group: fmean(share.count / share.n for share in each)
        for group, each in shares.items()
        if each and all(share.interval and share.interval.high < level for share in each)
    }


def _orders(group: Group) -> list[OrderCheck]:
    return [result.checks.order for result in group.results if result.checks.order]


def _texts(group: Group) -> list[TextCheck]:
    return [result.checks.text for result in group.results if result.checks.text]


def _order_row(checks: Sequence[OrderCheck]) -> dict[str, str]:
    row = {
        "order consistency": _share_cell([each.consistency for each in checks]),
        "not rotated": f"{max(each.n_unrotated for each in checks):,}",
    }
    for metric in _AVERAGED_METRICS:
        values = [each.averaged[metric] for each in checks]
        row[metric_title(metric)] = _cell(values, checks[0].averaged.intervals.get(metric))
    return row


def _text_row(checks: Sequence[TextCheck]) -> dict[str, str]:
    return {
        "text agreement": _share_cell([each.agreement for each in checks]),
        "no answer": _share_cell([each.no_answer for each in checks]),
        "text accuracy": _share_cell([each.accuracy for each in checks]),
    }


def _share_cell(shares: Sequence[Share]) -> str:
    return _cell([share.value for share in shares], shares[0].interval)


def _cell(values: Sequence[float | None], interval: Interval | None) -> str:
    defined = [value for value in values if value is not None]
    mean = number(fmean(defined) if defined else None)
    return (
        f"{mean}\n[{number(interval.low)}, {number(interval.high)}]" if interval and not values[1:] else mean
    )
