"""Each model's paired change from its baseline, and its curve over training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any

from alignment_lab.eval.baselines import chosen_name, default_baselines, named_baselines, origin
from alignment_lab.eval.measures import measure_scores
from alignment_lab.eval.paired import Change, answer_drift, change_keys, paired_changes
from alignment_lab.eval.pairing import FORCEABLE, QUESTIONS, mismatch, pairs_of, scores_on, shared_ids
from alignment_lab.eval.pooling import Group, grouped, named_apart, pool, task_key
from alignment_lab.eval.predictions import Hashes
from alignment_lab.eval.results import Result
from alignment_lab.runs.fingerprint import Diff
from alignment_lab.runs.model_ref import BASE, ModelRef

CURVE_METRICS = ("accuracy", "confidence", "overconfidence", "ece", "nll", "format_prob", "letter_mass")


@dataclass(frozen=True, eq=False)
class Difference:
    """The change from `baseline` to `group`, on the `n` questions that both answered."""

    group: Group
    baseline: Group
    n: int
    changes: Mapping[str, Change]
    """By metric. A metric that is undefined for either side is left out."""
    common_step: int | None = None
    """Set if the group is at a step that all schemes share, and not at its last."""

    @property
    def provisional(self) -> bool:
        """Whether it rests on one seed of training or, for a fitted calibrator, on one draw of examples."""
        if calibration := self.group.first.calibration:
            return calibration.fitted
        return 1 in (len(self.group.seeds), len(self.baseline.seeds))

    def to_json(self) -> dict[str, Any]:
        """The flat record that `compare --json` prints. docs/comparing.md describes its keys."""
        group, result = self.group, self.group.first
        return {
            "task": result.task,
            "partial": result.partial,
            "n_trained": result.n_trained,
            "format": result.prompt.format,
            "style": result.prompt.style,
            "model": result.model.model,
            "scheme": result.method or result.model.scheme,
            "model_written": result.task == "general_knowledge",
            "name": group.name,
            "variant": result.model.keys,
            "shots": result.prompt.shots,
            "steps": "" if result.method else group.steps,
            "baseline": self.baseline.full_label,
            "baseline_shots": self.baseline.prompt.shots,
            "n": self.n,
            "common_step": self.common_step,
            "seeds": 0 if result.method else len(group.seeds),
            "provisional": self.provisional,
            **change_keys(self.changes),
        }


@dataclass(frozen=True, eq=False)
class Curve:
    """The metrics of one training at each scored step. All steps are on the same `n` questions, zero-shot."""

    model: ModelRef
    """At its last checkpoint."""
    base: Group
    checkpoints: Sequence[Result]
    """In the order of their steps."""
    ids: Hashes

    @property
    def n(self) -> int:
        return len(self.ids)

    @cached_property
    def points(self) -> dict[int, dict[str, float | None]]:
        """By step and then by metric, with `drift`. Step 0 is the base model."""
        start = scores_on(self.base.first, self.ids)
        steps = {0: start} | {each.model.step or 0: scores_on(each, self.ids) for each in self.checkpoints}
        return {
            step: {
                **measure_scores(scores, intervals=False, only=CURVE_METRICS).values,
                "drift": float(answer_drift(start, scores).mean()),
            }
            for step, scores in steps.items()
        }


@dataclass
class Analysis:
    """Results, pooled over their seeds and draws, and set against their baselines."""

    results: list[Result]
    """Every result, earlier checkpoints included, named so that different models stay apart."""
    groups: list[Group]
    """The final results."""
    differences: list[Difference] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What could not be pooled or paired, and why."""


def analyse(results: Sequence[Result], *, baseline: str | None = None, force: bool = False) -> Analysis:
    """Compare each model with the one it came from or, if `baseline` names one, with that.

    With `force`, results are paired even if their prompts or their precision differ.
    """
    named, notes = named_apart(results)
    analysis = Analysis(named, pool(result for result in named if result.final), notes=notes)
    comparer = _Comparer(analysis, force)
    chosen = chosen_name(baseline, analysis.groups) if baseline else None
    for groups in grouped(analysis.groups, lambda group: group.task_key):
        comparer.note_unlike_bases(groups)
        for group in groups:
            for each in (
                named_baselines(chosen, group, groups) if chosen else default_baselines(group, groups)
            ):
                comparer.add_difference(each, group)
            comparer.note_if_unpaired(group, groups, chosen)
        if not chosen:
            comparer.add_curves(groups)
    analysis.notes = list(dict.fromkeys(analysis.notes))
    return analysis


class _Comparer:
    """Adds differences, curves and notes to an analysis."""

    def __init__(self, analysis: Analysis, force: bool) -> None:
        self._analysis, self._force = analysis, force

    def add_difference(
        self, baseline: Group, group: Group, common_step: int | None = None, ids: Hashes | None = None
    ) -> None:
        ids = shared_ids([*baseline.results, *group.results]) if ids is None else ids
        if not self._may_pair(baseline, group, ids):
            return
        both = f"{group.label} and {baseline.full_label}"
        most = max(result.n for result in (*baseline.results, *group.results))
        if len(ids) < most and not common_step:
            self._note(
                group,
                f"{both} differ in questions, and are paired on the {len(ids):,} of {most:,} "
                "that they share.",
            )
        if group.prompt.shots and baseline.prompt.shots and group.draws != baseline.draws:
            self._note(
                group, f"{both} differ in their number of draws, and are paired on those that they share."
            )
        changes = paired_changes(pairs_of(baseline, group, ids))
        self._analysis.differences.append(Difference(group, baseline, len(ids), changes, common_step))

    def add_curves(self, groups: Sequence[Group]) -> None:
        """Follow each trained model from its base, on the questions that all their checkpoints answered."""
        trained = [
            each
            for each in self._analysis.differences
            if each.group in groups and each.group.model.step and not each.group.first.method
            if not (each.group.prompt.shots or each.baseline.prompt.shots or each.group.model.family)
        ]
        zero_shot = [
            r for r in self._analysis.results if task_key(r) == groups[0].task_key and not r.prompt.shots
        ]
        for same in grouped(trained, lambda each: each.baseline.name):
            base, names = same[0].baseline, {each.group.name for each in same}
            checkpoints = [result for result in zero_shot if result.model.name in names and not result.method]
            ids = shared_ids([base.first, *checkpoints])
            if all(self._may_pair(base, Group([result]), ids) for result in checkpoints):
                trainings = grouped(checkpoints, lambda result: result.model.label)
                self._analysis.curves += [_curve(base, training, ids) for training in trainings]
                self._add_common_step(base, trainings)

    def note_if_unpaired(self, group: Group, groups: Sequence[Group], chosen: str | None) -> None:
        model = group.model
        if chosen:
            if group.name != chosen and not named_baselines(chosen, group, groups):
                self._note(group, f"{group.label} is not paired: {chosen} was not scored in this way.")
            return
        is_derived = model.parent or (model.scheme != BASE and not model.family)
        if is_derived and not group.first.method and not origin(group, groups):
            wanted = "its family's first stage" if model.family else "a base of the same weights"
            self._note(
                group, f"{group.name} is not paired: {wanted} was not scored in this format and style."
            )

    def note_unlike_bases(self, groups: Sequence[Group]) -> None:
        """Say why the schemes of two studies lie in different tables."""
        bases = [
            group for group in groups if group.model.is_base and not (group.model.alias or group.first.method)
        ]
        for one, other in combinations(bases, 2):
            if one.shots != other.shots or one.first.runs & other.first.runs:
                continue
            ids = shared_ids([one.first, other.first])
            parts = dict(mismatch(one, other, ids).parts)
            if QUESTIONS not in parts and len(ids) < max(one.first.n, other.first.n):
                parts["questions"] = (None, None)
            if diff := Diff(
                parts | dict(one.first.fingerprint.only("weights").diff(other.first.fingerprint).parts)
            ):
                self._note(
                    one,
                    f"{one.name} and {other.name} differ in {diff.names()}. "
                    "Each scheme stands against its own base only.",
                )

    def _add_common_step(self, base: Group, trainings: Sequence[Sequence[Result]]) -> None:
        """If the schemes stopped at different steps, also compare them at the last step that all have."""
        if len({result.model.step for training in trainings for result in training if result.final}) == 1:
            return
        steps = set.intersection(*({result.model.step or 0 for result in training} for training in trainings))
        if not steps:
            self._note(
                base,
                "the schemes stopped at unequal steps and share no scored checkpoint. "
                "Set eval.checkpoint_limit above 0, or train.stop_loss=0.",
            )
            return
        at_step = [result for training in trainings for result in training if result.model.step == max(steps)]
        ids = shared_ids([base.first, *at_step])
        for group in pool(at_step):
            self.add_difference(base, group, max(steps), ids)

    def _may_pair(self, baseline: Group, group: Group, ids: Hashes) -> bool:
        diff = mismatch(baseline, group, ids)
        if not diff:
            return True
        forced = self._force and diff.parts.keys() <= FORCEABLE
        outcome = "are paired by force." if forced else "are not paired. Score both with the same options."
        precisions = " and ".join(map(str, diff.parts.get("precision", ())))
        what = diff.names().replace("precision", f"precision ({precisions})")
        self._note(group, f"{group.label} and {baseline.full_label} differ in {what}, and {outcome}")
        return forced

    def _note(self, group: Group, text: str) -> None:
        self._analysis.notes.append(f"{group.first.task}: {text}")


def _curve(base: Group, checkpoints: Sequence[Result], ids: Hashes) -> Curve:
    ordered = sorted(checkpoints, key=lambda result: result.model.step or 0)
    return Curve(ordered[-1].model, base, ordered, ids)
