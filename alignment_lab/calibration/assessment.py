"""From stored predictions to fitted calibrators and their results. No model is involved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import BaseModel, Field, JsonValue

from alignment_lab.calibration.calibrator import WHOLE_TASK, Calibrator, Measured
from alignment_lab.calibration.decisions import fit_answer_sets, fit_threshold
from alignment_lab.calibration.fitting import Fitter, StoredCase
from alignment_lab.calibration.methods import METHODS, Method, temperature_of
from alignment_lab.calibration.selection import CrossValidator, with_recommendations
from alignment_lab.errors import LabError
from alignment_lab.eval.calibrated import NONE, Calibration, Decisions, Draw, FitWarning, Teacher
from alignment_lab.eval.measures import Measurements, measure_scores
from alignment_lab.eval.metrics import ece
from alignment_lab.eval.paired import Pair, paired_changes
from alignment_lab.eval.predictions import Predictions, PredictionsFile
from alignment_lab.eval.results import Result, record
from alignment_lab.runs import layout
from alignment_lab.runs.model_ref import BASE, distinct_slug, short_name, slug
from alignment_lab.runs.run import Run
from alignment_lab.storage import stored_json, write_json

_SHORTENED = "prompts were too long and lost demonstrations"


class StoredCalibration(BaseModel):
    """The content of calibration.json: which predictions fit what."""

    options: dict[str, JsonValue]
    methods: list[str] = Field(min_length=1)
    cases: list[StoredCase] = Field(min_length=1)
    coverage: float | None = None
    max_error: float | None = None
    seed: int = 0
    """Chooses the held-out questions and the folds."""

    @classmethod
    def load(cls, run: Run) -> Self:
        path = run.path / layout.CALIBRATION_CASES
        if not path.is_file():
            raise LabError(
                f"{run.path} holds no finished calibration. Give the --out of one, or run calibrate again."
            )
        with stored_json(path) as content:
            return cls.model_validate(content)

    def save(self, run: Run) -> None:
        write_json(run.path / layout.CALIBRATION_CASES, self.model_dump(mode="json"))

    @property
    def has_several_scales(self) -> bool:
        return len({case.meant_for.adapter_scale for case in self.cases}) > 1


def assess(run: Run, stored: StoredCalibration, methods: Sequence[str]) -> list[Result]:
    """Fit each method in each case, measure it on the scored questions, and store calibrators and results."""
    holds_out = bool(stored.coverage or stored.max_error)
    assessors = (_Assessor(stored, Fitter(case, run.path, holds_out, stored.seed)) for case in stored.cases)
    assessed = [assessor.assess(METHODS[name]) for assessor in assessors for name in methods]
    results = with_recommendations([result for _, _, result in assessed])
    record(run, results[0].model, stored.options, results)
    for calibrator, file, _ in assessed:
        calibrator.save(run.path / file)
    return results


@dataclass(frozen=True)
class _Assessor:
    """Assesses the methods in one case."""

    stored: StoredCalibration
    fitter: Fitter

    def assess(self, method: Method) -> tuple[Calibrator, str, Result]:
        """Return the method's calibrator, the name of its file, and its result."""
        case, scored, file = self.fitter.case, self._scored, self._file
        calibrators = self.fitter.calibrators(method)
        first, calibrated = self._with_decisions(calibrators[0]), [each.apply(scored) for each in calibrators]
        # The row of `none` keeps the raw confidence in its plain keys, like any other row of this model.
        result = Result.of(scored if method.name == NONE else calibrated[0], file)
        decisions = self._decisions(first)
        first = first.model_copy(update={"measured": _measured(result.metrics, self._before, decisions)})
        before, after = file.hashed.scores.normalized(), first.apply(file.hashed).scores
        calibration = Calibration(
            method.name,
            first,
            self._file_name(method),
            fitted=first.fitted_on.draw is not None,
            draws=[_draw(*each) for each in zip(calibrators, calibrated, strict=True)],
            warnings=list(_warnings(calibrators)),
            per_subject=WHOLE_TASK not in first.fits,
            subject_temperatures={name: temperature_of(first.fit_for(name)) for name in result.subjects},
            ece_change=paired_changes([Pair(before, after)])["ece"],
            teacher=self._teacher,
            labelled=case.labelled_name,
            doubt=first.doubt,
            cross_validation=self._validator.measure(method, first.fits) if case.labelled else None,
            decisions=decisions,
        )
        return first, calibration.file, replace(result, calibration=calibration)

    @cached_property
    def _scored(self) -> Predictions:
        """The scored questions' predictions, under the name by which the report shows their model."""
        scored, meant_for = self.fitter.load(self.fitter.case.scored), self.fitter.case.meant_for
        alias = short_name(meant_for.model) if scored.model.scheme == BASE else None
        return replace(scored, model=replace(scored.model, model=meant_for.model, alias=alias))

    @cached_property
    def _file(self) -> PredictionsFile:
        return PredictionsFile(self.fitter.folder, self.fitter.case.scored)

    @cached_property
    def _before(self) -> Measurements:
        return measure_scores(self._scored.scores, intervals=False, only=["ece_normalized", "nll"])

    @cached_property
    def _validator(self) -> CrossValidator:
        return CrossValidator(self.fitter)

    @cached_property
    def _teacher(self) -> Teacher | None:
        if not self.fitter.case.base_scored:
            return None
        base = self.fitter.load(self.fitter.case.base_scored)
        return Teacher(base.model.model, base.prompt.shots, measure_scores(base.scores, intervals=False))

    def _file_name(self, method: Method) -> str:
        scale = f"-scale{self.fitter.case.meant_for.adapter_scale}" * self.stored.has_several_scales
        task, tasks = self._scored.task, {case.meant_for.task for case in self.stored.cases}
        is_alike = any(other != task and slug(other) == slug(task) for other in tasks)
        name = f"{distinct_slug(task) if is_alike else slug(task)}-{self._scored.prompt}{scale}-{method.name}"
        return f"{layout.CALIBRATORS}/{name}.json"

    def _with_decisions(self, calibrator: Calibrator) -> Calibrator:
        """Set the answer sets and the threshold on the labelled questions that no fit has seen."""
        if not self.fitter.holds_out:
            return calibrator
        fitting, held_out = self.fitter.halves
        sets = threshold = None
        if coverage := self.stored.coverage:
            probs = calibrator.probabilities(held_out.letter_logprobs, held_out.subjects)
            sets = fit_answer_sets(probs, held_out.answers, coverage)
        if max_error := self.stored.max_error:
            guide, test = (calibrator.apply(each).scores for each in (fitting, held_out))
            threshold = fit_threshold(
                (guide.confidence, guide.correct), (test.confidence, test.correct), max_error
            )
        return calibrator.model_copy(update={"answer_sets": sets, "threshold": threshold})

    def _decisions(self, calibrator: Calibrator) -> Decisions | None:
        """Measure the answer sets and the threshold on the scored questions."""
        if not self.fitter.holds_out:
            return None
        scored, decisions = self._scored, Decisions(n_held_out=len(self.fitter.halves[1]))
        if sets := calibrator.answer_sets:
            probs = calibrator.probabilities(scored.letter_logprobs, scored.subjects)
            members = sets.contain(probs, np.isfinite(scored.letter_logprobs))
            decisions = replace(
                decisions,
                target_coverage=sets.coverage,
                coverage=float(members[np.arange(len(scored)), scored.answers].mean()),
                set_size=float(members.sum(axis=1).mean()),
                labels_for_sets=sets.needed and 2 * sets.needed,
            )
        if threshold := calibrator.threshold:
            scores = calibrator.apply(scored).scores
            answered = ~threshold.abstains(scores.confidence)
            decisions = replace(
                decisions,
                max_error=threshold.max_error,
                threshold_level=threshold.level,
                threshold=threshold.confidence,
                answered=float(answered.mean()),
                error_when_answered=float(1 - scores.correct[answered].mean()) if answered.any() else None,
                labels_for_threshold=threshold.needed and 2 * threshold.needed,
            )
        return decisions


def _measured(after: Measurements, before: Measurements, decisions: Decisions | None) -> Measured:
    values = {key: after[key] for key in ("accuracy", "nll", "brier")}
    values |= {key: after[f"{key}_normalized"] for key in ("confidence", "ece", "ece_floor_95")}
    values |= {"questions": after.n, "ece_before": before["ece_normalized"], "nll_before": before["nll"]}
    for key in ("coverage", "set_size", "answered", "error_when_answered") if decisions else ():
        values[key] = getattr(decisions, key)
    return Measured.model_validate(values)


def _draw(calibrator: Calibrator, calibrated: Predictions) -> Draw:
    temperatures = [each for fit in calibrator.fits.values() if (each := temperature_of(fit)) is not None]
    scores = calibrated.scores
    median = float(np.median(temperatures)) if temperatures else None
    return Draw(median, float(scores.confidence.mean()), ece(scores.confidence, scores.correct))


def _warnings(calibrators: Sequence[Calibrator]) -> Iterator[FitWarning]:
    for draw, calibrator in enumerate(calibrators):
        for subject, fit in calibrator.fits.items():
            if fit.caution:
                yield FitWarning(draw, subject, fit.caution)
        if calibrator.fitted_on.shortened:
            yield FitWarning(draw, WHOLE_TASK, _SHORTENED)
