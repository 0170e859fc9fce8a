"""Lining results up question by question, and finding out whether they may be compared."""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from alignment_lab.config.wording import ENGLISH
from alignment_lab.eval.metrics import Indices
from alignment_lab.eval.paired import Pair
from alignment_lab.eval.pooling import Group
from alignment_lab.eval.predictions import Hashes
from alignment_lab.eval.results import Result
from alignment_lab.eval.scores import Scores
from alignment_lab.hashing import digest
from alignment_lab.runs.fingerprint import Diff, Fingerprint

QUESTIONS = "questions, options or answers"
WORDING = "prompt wording"
_DEFAULT_WORDING = Fingerprint({WORDING: digest(ENGLISH.model_dump())})
FORCEABLE = {"prompts", WORDING, "precision", "topic"}
"""What may differ between two results that are paired by force."""


def shared_ids(results: Iterable[Result]) -> Hashes:
    """The hashed ids of the questions that all the results have, in order."""

    def common(ours: Hashes, theirs: Hashes) -> Hashes:
        return ours if np.array_equal(ours, theirs) else ours[np.isin(ours, theirs)]

    return reduce(common, (_column(result, "id") for result in results))


def rows_of(result: Result, ids: Hashes) -> Indices:
    """Where these questions lie in the result's hashed predictions."""
    return np.searchsorted(_column(result, "id"), ids)


def scores_on(result: Result, ids: Hashes) -> Scores:
    scores = result.predictions.scores
    return scores if len(ids) == len(scores) else scores.take(rows_of(result, ids))


def matched(before: Group, after: Group) -> list[tuple[Result, Result]]:
    """Match each draw of demonstrations with the same draw, and each seed with the same seed.

    A zero-shot result goes with every draw. If the two have different seeds, each goes with each.
    """
    return [
        (one, other)
        for other in after.results
        for one in before.results
        if (one.prompt.draw == other.prompt.draw or not (one.prompt.shots and other.prompt.shots))
        and (one.model.seed == other.model.seed or before.seeds != after.seeds)
    ]


def pairs_of(before: Group, after: Group, ids: Hashes) -> list[Pair]:
    """The matched scores on these questions, each labelled with the seed and the draw that it repeats."""
    scores = {result: scores_on(result, ids) for result in (*before.results, *after.results)}
    crossed = before.seeds != after.seeds
    second_factors: dict[tuple[int, int | None], int] = {}
    pairs = []
    for one, other in matched(before, after):
        # Where the baseline has seeds of its own, they add to the noise as draws do.
        factor = max(one.prompt.draw, other.prompt.draw), one.model.seed if crossed else None
        draw = second_factors.setdefault(factor, len(second_factors))
        pairs.append(Pair(scores[one], scores[other], other.model.seed, draw))
    return pairs


def mismatch(before: Group, after: Group, ids: Hashes) -> Diff:
    """What differs between two groups on these questions, and should not."""
    pairs = matched(before, after)
    if not len(ids) or not pairs:
        return Diff({QUESTIONS: (None, None)})
    diffs = [_compared(one, other, ids).diff(_compared(other, one, ids)) for one, other in pairs]
    parts = {name: values for diff in diffs for name, values in diff.parts.items()}
    # Other questions always make other prompts, so naming both would only confuse.
    return Diff(
        {name: values for name, values in parts.items() if name != "prompts" or QUESTIONS not in parts}
    )


def _compared(result: Result, partner: Result, ids: Hashes) -> Fingerprint:
    """The parts of a result that must equal its partner's."""
    rows = rows_of(result, ids)
    parts = {QUESTIONS: digest(_column(result, "question")[rows].tobytes())}
    if result.prompt == partner.prompt:  # Between settings, the prompts are what is being compared.
        parts["prompts"] = digest(_column(result, "prompt")[rows].tobytes())
    else:
        parts[WORDING] = str((_DEFAULT_WORDING | result.fingerprint)[WORDING])
    same_model = result.model.label == partner.model.label and result.model.step == partner.model.step
    return Fingerprint(parts) | result.fingerprint.only(
        "precision", "topic", *(("weights", "adapter") * same_model)
    )


def _column(result: Result, name: str) -> Hashes:
    return result.file.hashed.table[name].to_numpy()
