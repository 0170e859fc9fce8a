"""From stored predictions to fitted calibrators and their results. No model is involved."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, JsonValue

from alignment_lab.calibration.calibrator import WHOLE_TASK, Calibrator, FittedOn, MeantFor
from alignment_lab.calibration.methods import METHODS, Method, temperature_of
from alignment_lab.calibration.orders import IN_ORDERS, earlier_examples
from alignment_lab.errors import LabError
from alignment_lab.eval.calibrated import NONE, Calibration, Draw, FitWarning, Teacher
from alignment_lab.eval.measures import measure_scores
from alignment_lab.eval.metrics import ece
from alignment_lab.eval.paired import Pair, paired_changes
from alignment_lab.eval.predictions import Predictions, PredictionsFile
from alignment_lab.eval.results import Result, record
from alignment_lab.runs import layout
from alignment_lab.runs.model_ref import BASE, short_name, slug
from alignment_lab.runs.run import Run
from alignment_lab.storage import stored_json, write_json

_SHORTENED = "prompts were too long and lost demonstrations"

Load = Callable[[str], Predictions]


class StoredCase(BaseModel):
    """One task and prompt of a calibration. Files of predictions are named from the run directory."""

    meant_for: MeantFor
    scored: str
    base_scored: str | None
    labelled: list[str]
    """One for each draw of examples, as are the next three."""
    matched: list[str]
    base_matched: list[str]
    examples: list[dict[str, list[str]]]
    unlabelled: str | None


class StoredCalibration(BaseModel):
    """The content of calibration.json: which predictions fit what."""

    options: dict[str, JsonValue]
    methods: list[str]
    cases: list[StoredCase]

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


def assess(run: Run, stored: StoredCalibration, methods: Sequence[str]) -> list[Result]:
    """Fit each method in each case, measure it on the scored questions, and store calibrators and results."""
    fitted = [pair for case in stored.cases for pair in _assess_case(case, methods, run.path)]
    results = [result for _, result in fitted]
    record(run, results[0].model, stored.options, results)
    for calibrator, result in fitted:
        calibrator.save(run.path / _file_name(calibrator.method, result))
    return results


def _assess_case(case: StoredCase, methods: Sequence[str], folder: Path) -> list[tuple[Calibrator, Result]]:
    load: Load = cache(lambda name: Predictions.load(folder / name))
    scored, file = load(case.scored), PredictionsFile(folder, case.scored)
    name = case.meant_for.model
    alias = short_name(name) if scored.model.scheme == BASE else None
    scored = replace(scored, model=replace(scored.model, model=name, alias=alias))
    teacher = _teacher(load(case.base_scored)) if case.base_scored else None

    assessed = []
    for method in (METHODS[each] for each in methods):
        calibrators = _calibrators(case, method, load)
        first, calibrated = calibrators[0], [each.apply(scored) for each in calibrators]
        # The row of `none` keeps the raw confidence in its plain keys, like any other row of this model.
        result = Result.of(scored if method.name == NONE else calibrated[0], file)
        calibration = Calibration(
            method.name,
            first,
            _file_name(method.name, result),
            fitted=method.needs != "nothing",
            draws=[_draw(*each) for each in zip(calibrators, calibrated, strict=True)],
            warnings=_warnings(calibrators),
            per_subject=WHOLE_TASK not in first.fits,
            subject_temperatures={name: temperature_of(first.fit_for(name)) for name in result.subjects},
            ece_change=paired_changes(
                [Pair(file.hashed.scores.normalized(), first.apply(file.hashed).scores)]
            )["ece"],
            teacher=teacher,
        )
        assessed.append((first, replace(result, calibration=calibration)))
    return assessed


def _file_name(method: str, result: Result) -> str:
    return f"{layout.CALIBRATORS}/{slug(result.task)}-{result.prompt}-{method}.json"


def _calibrators(case: StoredCase, method: Method, load: Load) -> list[Calibrator]:
    """Fit one for each draw of examples, or just one if the method learns nothing from them."""
    if method.needs == "nothing":
        return [Calibrator(method=method.name, fits={WHOLE_TASK: method.fit()}, meant_for=case.meant_for)]
    if not (case.labelled if method.needs == "labels" else case.base_matched):
        raise LabError(
            f"This run did not score what {method.name} needs. Run calibrate again with that method."
        )
    return [_fit_draw(case, method, draw, load) for draw in range(len(case.examples))]


def _fit_draw(case: StoredCase, method: Method, draw: int, load: Load) -> Calibrator:
    aligned = load((case.labelled if method.needs == "labels" else case.matched)[draw])
    fitted_on = FittedOn(draw=draw, examples=case.examples[draw], shortened=_shortened(aligned))
    base = None
    if method.needs == "base":
        base = load(case.base_matched[draw])
        about_base = {"base": base.model.model, "base_weights": base.fingerprint["weights"]}
        shortened = fitted_on.shortened or _shortened(base)
        fitted_on = fitted_on.model_copy(
            update=about_base | {"unlabelled": case.unlabelled, "shortened": shortened}
        )
        aligned, base = aligned.only(base.ids), base.only(aligned.ids)
    fits = {}
    for subject in case.examples[draw]:
        rows = (aligned.subjects == subject) | (subject == WHOLE_TASK)
        fits[subject] = method.fit(
            aligned.letter_logprobs[rows],
            answers=aligned.answers[rows],
            base_logits=None if base is None else base.letter_logprobs[rows],
        )
    fitted_on = fitted_on.model_copy(update={"predictions": len(aligned)})
    return Calibrator(method=method.name, fits=fits, meant_for=case.meant_for, fitted_on=fitted_on)


def _shortened(predictions: Predictions) -> bool:
    """Whether any prompt was skipped or lost demonstrations."""
    prompt = predictions.prompt
    wanted = (
        [earlier_examples(name) for name in predictions.ids]
        if prompt.demonstrations == IN_ORDERS
        else prompt.shots
    )
    return bool(predictions.skipped or (predictions.table["shots_used"].to_numpy() < wanted).any())


def _draw(calibrator: Calibrator, calibrated: Predictions) -> Draw:
    temperatures = [each for fit in calibrator.fits.values() if (each := temperature_of(fit)) is not None]
    scores = calibrated.scores
    median = float(np.median(temperatures)) if temperatures else None
    return Draw(median, float(scores.confidence.mean()), ece(scores.confidence, scores.correct))


def _warnings(calibrators: Sequence[Calibrator]) -> list[FitWarning]:
    warnings = []
    for draw, calibrator in enumerate(calibrators):
        warnings += [
            FitWarning(draw, subject, fit.caution) for subject, fit in calibrator.fits.items() if fit.caution
        ]
        if calibrator.fitted_on.shortened:
            warnings.append(FitWarning(draw, WHOLE_TASK, _SHORTENED))
    return warnings


def _teacher(base: Predictions) -> Teacher:
    return Teacher(base.model.model, base.prompt.shots, measure_scores(base.scores, intervals=False))
