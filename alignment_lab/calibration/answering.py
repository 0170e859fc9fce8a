"""Answering new questions with a calibrator, a part at a time, so that a killed job can go on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from alignment_lab.calibration.calibrator import WHOLE_TASK, Calibrator
from alignment_lab.config.prompt import PromptConfig
from alignment_lab.errors import LabError
from alignment_lab.eval.evaluator import model_fingerprint
from alignment_lab.eval.scores import renormalize
from alignment_lab.hashing import digest
from alignment_lab.models.scorer import Scorer
from alignment_lab.progress import Advance, progress, say
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.prompts import IDENTIFIER
from alignment_lab.questions.question import LETTERS, Question, Task
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.storage import read_json, remove, stored_json, write_json

Answer = dict[str, Any]
"""A question's record as the user gets it, without its id and its text."""

_FINGERPRINT = "fingerprint.json"


@dataclass(frozen=True)
class Answerer:
    calibrator: Calibrator
    prompt: PromptConfig
    questions: Sequence[Question]

    def __post_init__(self) -> None:
        if self.prompt.shots > (held := self.calibrator.meant_for.shots):
            raise LabError(
                f"The calibrator holds {held} demonstrations, and {self.prompt.shots} shots were "
                f"asked for. Run calibrate with --shots {self.prompt.shots}."
            )
        for subject in sorted({question.subject for question in self.questions}):
            self.calibrator.fit_for(subject)

    def answer(self, scorer: Scorer, folder: Path | None = None) -> list[dict[str, Any]]:
        """Return a record for each question. Each finished part is saved in `folder`, and found there again.

        Only one part's prompts and tokens are in memory at a time.
        """
        parts, answers = list(self._parts(scorer.questions_per_part)), dict[str, Answer]()
        if folder:
            answers = _resume(folder, self._fingerprint(scorer))
        if waiting := [(number, part) for number, part in enumerate(parts) if part[0].id not in answers]:
            total = sum(len(part) for _, part in waiting)
            shortest = min(self.questions, key=lambda each: len(each.text) + sum(map(len, each.options)))
            with scorer.loaded(), progress("Answering", total, "questions") as advance:
                for number, part in waiting:
                    found = self._answer_part(scorer, part, shortest, advance)
                    if folder:
                        write_json(folder / f"part-{number}.json", found)
                    answers |= found
        if skipped := sum(answer["answer"] is None for answer in answers.values()):
            say(f"{skipped:,} questions are longer than the model's context, and get no answer.")
        if shortened := sum(a.get("shots_used") not in (None, self.prompt.shots) for a in answers.values()):
            say(
                f"{shortened:,} prompts were too long and lost demonstrations, so their confidences may not "
                "be calibrated. See `shots_used`."
            )
        return [{"id": each.id, "question": each.text, **answers.pop(each.id)} for each in self.questions]

    def _parts(self, size: int) -> Iterator[list[Question]]:
        """A subject stays together, as its prompts share a prefix."""
        ordered = sorted(self.questions, key=lambda question: question.subject)
        return (ordered[start : start + size] for start in range(0, len(ordered), size))

    def _fingerprint(self, scorer: Scorer) -> Fingerprint:
        questions = [digest([each.id, each.text, each.options, each.subject]) for each in self.questions]
        parts = {
            "calibrator": digest(self.calibrator.model_dump(mode="json")),
            "prompt": str(self.prompt),
            "questions": digest(questions),
            "size of the parts": str(scorer.questions_per_part),
        }
        return model_fingerprint(scorer, self.prompt.style == "chat") | Fingerprint(parts)

    def _answer_part(
        self, scorer: Scorer, part: Sequence[Question], shortest: Question, advance: Advance
    ) -> dict[str, Answer]:
        answers = dict.fromkeys((question.id for question in part), self._no_answer())
        # Encoding refuses questions of which none fits the context. That is to hold for the file, not a part.
        encoded = scorer.encode(self.eval_set(list(dict.fromkeys([*part, shortest])))).only(answers)
        scores = scorer.score(encoded, advance) if encoded.items else None
        items = (scores.fitted or encoded).items if scores else ()
        if scores and (asked := [item.question for item in items]):
            for item, answer in zip(items, self._answers(asked, scores.letter_logprobs), strict=True):
                answers[item.question.id] = answer | self._shots_used(item.shots)
        if scores and scores.missing is not None:
            missing = dict(zip((each.id for each in asked), scores.missing, strict=True))
            for name, answer in answers.items():
                answers[name] = answer | {"missing_letters": list(missing.get(name, "").strip(IDENTIFIER))}
        return answers

    def eval_set(self, asked: Sequence[Question]) -> EvalSet:
        meant_for = self.calibrator.meant_for
        stored, instruction = meant_for.demonstrations, meant_for.task_instruction()
        subjects = {question.subject for question in asked}
        shown = {subject: tuple(stored.get(subject, stored.get(WHOLE_TASK, []))) for subject in subjects}
        questions = tuple(question.with_instruction(instruction) for question in asked)
        task = Task("questions", questions, topic=meant_for.topic, wording=meant_for.wording)
        return EvalSet(task, self.prompt, shown)

    def _answers(self, asked: Sequence[Question], logits: np.ndarray) -> Iterator[Answer]:
        calibrator, subjects = self.calibrator, [question.subject for question in asked]
        confidence, probs = (
            calibrator.confidence(logits, subjects),
            calibrator.probabilities(logits, subjects),
        )
        uncalibrated, mass = renormalize(logits)[0].max(axis=1), np.exp(logits).sum(axis=1)
        for row, (question, picked) in enumerate(zip(asked, logits.argmax(axis=1), strict=True)):
            answer: Answer = {
                "answer": LETTERS[picked],
                "option": question.options[picked],
                "confidence": float(confidence[row]),
                "uncalibrated_confidence": float(uncalibrated[row]),
                "letter_mass": float(mass[row]),
                "probabilities": probs[row, : len(question.options)].tolist(),
            }
            if calibrator.answer_sets:
                members = calibrator.answer_sets.contain(probs[row], np.isfinite(logits[row]))
                answer["answer_set"] = [LETTERS[option] for option in np.flatnonzero(members)]
            if calibrator.threshold:
                answer["abstain"] = bool(calibrator.threshold.abstains(confidence[row]))
            yield answer

    def _no_answer(self) -> Answer:
        """The record of a question that is too long for the model."""
        keys = ["answer", "option", "confidence", "uncalibrated_confidence", "letter_mass", "probabilities"]
        answer: Answer = dict.fromkeys(keys + ["answer_set"] * bool(self.calibrator.answer_sets))
        return answer | ({"abstain": True} if self.calibrator.threshold else {}) | self._shots_used(None)

    def _shots_used(self, shots: int | None) -> Answer:
        return {"shots_used": shots} if self.prompt.shots else {}


def _resume(folder: Path, fingerprint: Fingerprint) -> dict[str, Answer]:
    """Return the answers that an earlier job saved, if it had the same model, calibrator and questions."""
    path, parts = folder / _FINGERPRINT, sorted(folder.glob("part-*.json"))
    answers: dict[str, Answer] = {}
    if parts and path.is_file():
        with stored_json(path) as content:
            diff = Fingerprint(dict(content)).diff(fingerprint)
        if not diff:
            for part in parts:
                answers |= read_json(part)
            say(f"Going on from {len(answers):,} saved answers.")
            return answers
        say(f"Starting again, as the unfinished answers differ in {diff.names()}.")
    for part in parts:
        remove(part)
    write_json(path, fingerprint.parts)
    return answers
