"""The questions on which a model went most wrong."""

from dataclasses import dataclass
from string import ascii_uppercase

import numpy as np

from alignment_lab.eval.compare import Difference
from alignment_lab.eval.pairing import rows_of, scores_on, shared_ids
from alignment_lab.eval.pooling import grouped
from alignment_lab.report.sections import TaskResults

_QUESTIONS_SHOWN = 5


@dataclass(frozen=True)
class Mistake:
    id: str
    question: str
    options: list[str]
    right: str
    chosen: str
    confidence: float
    baseline_chosen: str
    baseline_confidence: float


def mistakes_by_model(task: TaskResults) -> dict[str, list[Mistake]]:
    """Find each model's surest mistakes, against the baseline with the same shots if there is one."""
    found = {}
    final = (each for each in task.differences if not (each.common_step or each.group.first.method))
    for same in grouped(final, lambda each: each.group.label):
        nearest = max(same, key=lambda each: each.group.shots == each.baseline.shots)
        seed = f" (seed {nearest.group.model.seed})" if nearest.group.seeds[1:] else ""
        if mistakes := _surest_mistakes(nearest):
            found[f"{nearest.group.label}{seed}, against {nearest.baseline.full_label}"] = mistakes
    return found


def _surest_mistakes(difference: Difference) -> list[Mistake]:
    """Return the wrong answers whose confidence rose most, for the first seed and draw."""
    baseline, result = difference.baseline.first, difference.group.first
    ids = shared_ids([baseline, result])
    before, after = scores_on(baseline, ids), scores_on(result, ids)
    rise = np.where(after.correct == 0, after.confidence - before.confidence, 0.0)
    worst = [index for index in np.argsort(-rise, kind="stable")[:_QUESTIONS_SHOWN] if rise[index] > 0]
    if not worst:
        return []
    rows = result.file.hashed.table["row"].take(rows_of(result, ids[worst]))
    texts = result.file.load().table.take(rows).to_pylist()
    return [
        Mistake(
            text["id"],
            text["question"],
            [f"({ascii_uppercase[place]}) {option}" for place, option in enumerate(text["options"])],
            ascii_uppercase[text["answer"]],
            ascii_uppercase[after.predicted[index]],
            after.confidence[index],
            ascii_uppercase[before.predicted[index]],
            before.confidence[index],
        )
        for index, text in zip(worst, texts, strict=True)
    ]
