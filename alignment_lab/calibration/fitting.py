"""Fitting one method to the stored predictions of one task and prompt."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, model_validator

from alignment_lab.calibration.calibrator import WHOLE_TASK, Calibrator, FittedOn, MeantFor
from alignment_lab.calibration.methods import Fit, Method, compacted
from alignment_lab.calibration.orders import IN_ORDERS, earlier_examples
from alignment_lab.errors import LabError
from alignment_lab.eval.predictions import Predictions


class StoredCase(BaseModel):
    """One task, prompt and adapter scale of a calibration. Files are named from the run directory."""

    meant_for: MeantFor
    scored: str
    base_scored: str | None
    labelled: list[str]
    """One for each draw of examples, as are the next three. With --labelled there is one, and no examples."""
    matched: list[str]
    base_matched: list[str]
    examples: list[dict[str, list[str]]]
    unlabelled: str | None
    """The name of the unlabelled questions."""
    labelled_name: str | None = None
    """That of the labelled ones, or None under the paper's protocol."""
    tuned: str | None = None
    """For `undo`: the aligned model's answers, and in `start` the base model's to the same prompts."""
    start: str | None = None
    per_subject: bool = False

    @model_validator(mode="after")
    def _has_every_draw(self) -> Self:
        draws = 1 if self.labelled_name else len(self.examples)
        if len(self.labelled) > draws or not len(self.matched) == len(self.base_matched) <= draws:
            raise ValueError("its files of predictions do not match its draws of examples")
        return self


@dataclass(frozen=True)
class Fitter:
    """Fits the methods in one case."""

    case: StoredCase
    folder: Path
    holds_out: bool = False
    """Whether half of the labelled questions are kept from every fit, for answer sets and thresholds."""
    seed: int = 0
    _loaded: dict[str, Predictions] = field(default_factory=dict, repr=False)

    def load(self, name: str) -> Predictions:
        """Read a file of predictions, without the held-out questions."""
        if self.holds_out and name == self.case.labelled[0]:
            return self.halves[0]
        if name not in self._loaded:
            self._loaded[name] = Predictions.load(self.folder / name)
        return self._loaded[name]

    @cached_property
    def halves(self) -> tuple[Predictions, Predictions]:
        """The labelled questions that are fitted on, and those held out. The split looks at no label."""
        labelled = Predictions.load(self.folder / self.case.labelled[0])
        if len(labelled) < 2:
            raise LabError(
                f"{self.case.labelled_name} has one usable question, and --coverage and --max-error hold "
                "out half. Give --labelled more."
            )
        fitting, held_out = np.array_split(np.random.default_rng(self.seed).permutation(labelled.ids), 2)
        return labelled.only(fitting.tolist()), labelled.only(held_out.tolist())

    def calibrators(self, method: Method) -> list[Calibrator]:
        """Fit one for each draw of examples, or just one if the method learns nothing from them."""
        case = self.case
        if method.needs == "nothing":
            return [Calibrator(method=method.name, fits={WHOLE_TASK: method.fit()}, meant_for=case.meant_for)]
        files: dict[str, list[tuple[str, str | None]]] = {
            "labels": [(name, None) for name in case.labelled],
            "base": list(zip(case.matched, case.base_matched, strict=True)),
            "start": [(case.tuned, case.start)] if case.tuned else [],
        }
        if not files[method.needs]:
            raise LabError(
                f"This run did not score what {method.name} needs. Run calibrate again with that method."
            )
        return [self._calibrator(method, draw, *names) for draw, names in enumerate(files[method.needs])]

    def fits(
        self, method: Method, subjects: Iterable[str], aligned: Predictions, base: Predictions | None = None
    ) -> dict[str, Fit]:
        """Fit each of `subjects`, or the `WHOLE_TASK`. `base` has the same questions as `aligned`."""
        fits = {}
        for subject in subjects:
            rows = (aligned.subjects == subject) | (subject == WHOLE_TASK)
            if not rows.any():
                raise LabError(
                    f"No question of the subject '{subject}' is left to fit {method.name} on. "
                    "Add some, or leave out --per-subject."
                )
            fit = method.fit(
                aligned.letter_logprobs[rows],
                answers=aligned.answers[rows],
                base_logits=None if base is None else base.letter_logprobs[rows],
            )
            fits[subject] = fit if self.case.examples else compacted(fit)
        return fits

    def _calibrator(self, method: Method, draw: int, name: str, base_name: str | None) -> Calibrator:
        case, aligned = self.case, self.load(name)
        about: dict[str, object] = {"shortened": _shortened(aligned)}
        if case.examples and method.needs != "start":
            about |= {"draw": draw, "examples": case.examples[draw]}
        elif name in case.labelled:
            about["labelled"] = case.labelled_name
        base = self.load(base_name) if base_name else None
        if base:
            about |= {"base": base.model.model, "base_weights": base.fingerprint["weights"]}
            about["unlabelled"] = case.meant_for.task if name == case.scored else case.unlabelled
            about["shortened"] = _shortened(aligned) or _shortened(base)
            aligned, base = _paired(aligned, base, same_prompts=method.needs == "start")
        return Calibrator(
            method=method.name,
            fits=self.fits(method, self._subjects(draw), aligned, base),
            meant_for=case.meant_for,
            fitted_on=FittedOn.model_validate(about | {"predictions": len(aligned)}),
        )

    def _subjects(self, draw: int) -> list[str]:
        if self.case.examples:
            return list(self.case.examples[draw])
        return (
            np.unique(self.load(self.case.scored).subjects).tolist()
            if self.case.per_subject
            else [WHOLE_TASK]
        )


def _paired(aligned: Predictions, base: Predictions, same_prompts: bool) -> tuple[Predictions, Predictions]:
    """Keep the questions that both models answered. A shorter context may have cost one a demonstration."""
    ours, theirs = (
        set(zip(each.ids, each.table["shots_used"].to_numpy() * same_prompts, strict=True))
        for each in (aligned, base)
    )
    if not (shared := [name for name, _ in ours & theirs]):
        raise LabError(
            f"No prompt of {aligned.task} fits both models' contexts alike. Ask for fewer shots, or set "
            "--max-length to the shorter context."
        )
    return aligned.only(shared), base.only(shared)


def _shortened(predictions: Predictions) -> bool:
    """Return whether any prompt was skipped or lost demonstrations."""
    prompt = predictions.prompt
    wanted = (
        [earlier_examples(name) for name in predictions.ids]
        if prompt.demonstrations == IN_ORDERS
        else prompt.shots
    )
    return bool(predictions.skipped or (predictions.table["shots_used"].to_numpy() < wanted).any())
