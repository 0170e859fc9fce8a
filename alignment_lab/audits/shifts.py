"""How far each checkpoint moved from the start, on the same questions. No model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from alignment_lab.calibration.methods import Temperature, fit
from alignment_lab.eval.intervals import bootstrap
from alignment_lab.eval.metrics import Floats
from alignment_lab.eval.paired import Change, Pair, answer_drift, change_keys, paired_changes
from alignment_lab.eval.pairing import scores_on, shared_ids
from alignment_lab.eval.pooling import grouped
from alignment_lab.eval.predictions import Hashes
from alignment_lab.eval.results import Result

NO_DRIFT = 1e-6
"""A smaller drift, in nats, may come from the order of float32 sums alone."""


@dataclass(frozen=True, eq=False)
class Shift:
    """The change from the starting model to one `result`, on the questions in `ids`."""

    start: Result
    result: Result
    ids: Hashes

    @property
    def step(self) -> int | None:
        return self.result.model.step

    @property
    def n(self) -> int:
        return len(self.ids)

    @cached_property
    def pair(self) -> Pair:
        return Pair(scores_on(self.start, self.ids), scores_on(self.result, self.ids))

    @cached_property
    def changes(self) -> dict[str, Change]:
        """By metric. One that needs answers is left out if the questions have none."""
        changes = paired_changes([self.pair])
        if self.result is self.start:  # No other questions could show a model to differ from itself.
            return {key: replace(change, low=0.0, high=0.0) for key, change in changes.items()}
        return changes

    @cached_property
    def drifts(self) -> Floats:
        return answer_drift(self.pair.before, self.pair.after)

    @property
    def drift(self) -> float:
        return float(self.drifts.mean())

    @cached_property
    def fit(self) -> Temperature:
        """The temperature that minimises KL(start, tuned at T) over the letters."""
        before, after = self.pair.before.letter_logprobs, self.pair.after.letter_logprobs
        fitted = fit("undo", after, base_logits=before)
        assert isinstance(fitted, Temperature)
        return fitted

    @cached_property
    def drift_after_temperature(self) -> float:
        after = self.pair.after
        cooled = replace(after, calibrated=self.fit.apply(after.letter_logprobs))
        return float(answer_drift(self.pair.before, cooled).mean())

    def on(self, ids: Hashes) -> "Shift":
        """The same shift on some of its questions."""
        return self if len(ids) == self.n else Shift(self.start, self.result, ids)

    def metrics_to_json(self) -> dict[str, float | None]:
        """The keys of `compare`, and those of the temperature."""
        scaled = {
            "temperature": self.fit.temperature,
            "drift_after_temperature": self.drift_after_temperature,
        }
        return change_keys(self.changes) | scaled

    def to_json(self) -> dict[str, Any]:
        """The row that `--json` prints. docs/audit.md describes its keys."""
        return self.result.to_json() | self.metrics_to_json()


@dataclass(frozen=True, eq=False)
class Removal:
    """What putting back one part of the start does to the final checkpoint's drift."""

    reverted: Shift
    whole: Shift
    """The final checkpoint on the same questions."""

    @cached_property
    def share(self) -> Change | None:
        """The share of the drift that goes, which is negative if drift grows. None if there is no drift."""
        if self.whole.drift < NO_DRIFT:
            return None
        before, after = self.whole.drifts, self.reverted.drifts
        with np.errstate(divide="ignore", invalid="ignore"):
            ends = bootstrap({"share": lambda counts: 1 - (counts @ after) / (counts @ before)}, len(before))
        interval = ends["share"] if len(before) > 1 else None
        return Change(1 - self.reverted.drift / self.whole.drift, *(interval or ()))

    def to_json(self) -> dict[str, Any]:
        share = self.share
        values = (share.value, share.low, share.high) if share else (None, None, None)
        keys = ("drift_removed", "drift_removed_low", "drift_removed_high")
        return self.reverted.to_json() | dict(zip(keys, values, strict=True))


@dataclass(frozen=True, eq=False)
class History:
    """A fine-tune on one task with one kind of prompt."""

    steps: Sequence[Shift]
    """The start, and then every checkpoint in order."""
    final: Shift
    removals: Sequence[Removal] = ()

    @property
    def labelled(self) -> bool:
        return self.final.pair.before.labelled

    @cached_property
    def curve(self) -> list[Shift]:
        """Every step on the questions that all of them answered, so that they can be set side by side."""
        ids = shared_ids(each.result for each in self.steps)
        return [each.on(ids) for each in self.steps]

    def shown_since(self, metric: str) -> tuple[Shift, Shift | None]:
        """Return the first checkpoint from which the final change is shown throughout, and the one before.

        Going back from the end and stopping at the first interval that holds zero keeps the chance of
        naming a step too early at 5%, however many checkpoints there are.
        """
        direction, since = self.final.changes[metric].direction, self.final
        for earlier in reversed(self.steps[1 : self.steps.index(self.final)]):
            if earlier.changes[metric].direction != direction:
                return since, earlier
            since = earlier
        return since, None

    def rises_above(self, limit: float) -> bool:
        """Whether the whole interval of the change in confidence minus accuracy lies above `limit`."""
        change = self.final.changes.get("overconfidence")
        return change is not None and change.low is not None and change.low > limit

    def to_json(self) -> list[dict[str, Any]]:
        return [*(each.to_json() for each in self.steps), *(each.to_json() for each in self.removals)]


def shift_of(start: Result, result: Result) -> Shift:
    return Shift(start, result, shared_ids([start, result]))


def removal_of(final: Shift, reverted: Result) -> Removal:
    shift = shift_of(final.start, reverted)
    return Removal(shift, final.on(shift.ids))


def histories(results: Sequence[Result]) -> list[History]:
    """Arrange an audit's results by task and prompt. One that lacks its start or its end is left out."""
    found = []
    for same in grouped(results, lambda result: (result.task, result.prompt)):
        start = next((each for each in same if not each.model.parent), None)
        tuned = [each for each in same if each.model.parent and not each.model.reverted]
        if start is None or not any(each.final for each in tuned):
            continue
        shifts = [shift_of(start, each) for each in sorted(tuned, key=lambda each: each.model.step or 0)]
        final = next(each for each in shifts if each.result.final)
        reverted = [each for each in same if each.model.reverted and each.model.step == final.step]
        removals = [removal_of(final, each) for each in reverted]
        found.append(History([shift_of(start, start), *shifts], final, removals))
    return found
