"""Finding the part of a model that carries its drift, by putting back the start's weights part by part."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from alignment_lab.audits.scoring import Auditor
from alignment_lab.audits.shifts import History, removal_of
from alignment_lab.eval.results import Result
from alignment_lab.models.parts import Part
from alignment_lab.models.reverting import RevertedScorer, whole_parts

GROUPS = 4
NEARLY_ALL = 0.9
"""A group of layers that removes this share of the drift is halved, to look for a single layer."""


@dataclass
class _Search:
    auditor: Auditor
    histories: Sequence[History]
    limit: int
    results: list[Result] = field(default_factory=list)

    def share_removed(self, part: Part) -> float:
        """Score the final checkpoint with `part` put back. The share is the mean over tasks and prompts."""
        auditor, models, final = self.auditor, self.auditor.models, self.auditor.fine_tune.final
        ref = replace(models.ref(final.step), reverted=part)
        scorer = RevertedScorer(models.scorer(final), models.start, part)
        encoded = [auditor.subset(each, self.limit) for _, each in auditor.encoded]
        starts = [history.final.start for history in self.histories]
        results = [auditor.as_earlier(each, starts) for each in auditor.measure(ref, scorer, encoded)]
        auditor.record(ref, results)
        self.results += results
        removals = (
            removal_of(each.final, result) for each, result in zip(self.histories, results, strict=True)
        )
        return fmean(each.share.value if each.share else 0.0 for each in removals)


def locate(auditor: Auditor, histories: Sequence[History], limit: int) -> list[Result]:
    """Put back each quarter of the layers, then all the attention, then all the MLPs."""
    search = _Search(auditor, histories, limit)
    layers, *kinds = whole_parts(auditor.models.start.model)
    candidates = layers.split(GROUPS)
    while candidates:
        shares = {part: search.share_removed(part) for part in candidates}
        best = max(shares, key=lambda part: shares[part])
        candidates = best.split(2) if shares[best] >= NEARLY_ALL and best.layers[1:] else []
    for part in kinds:
        search.share_removed(part)
    return search.results
