"""`alignment-lab predict`: answers to unlabelled questions, each with its calibrated confidence."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import NonNegativeInt

from alignment_lab import distributed
from alignment_lab.calibration.calibrator import WHOLE_TASK, Calibrator
from alignment_lab.calibration.methods import fit
from alignment_lab.config.prompt import Format, PromptConfig, Style
from alignment_lab.config.schema import validate
from alignment_lab.errors import LabError
from alignment_lab.eval.options import ModelOptions
from alignment_lab.eval.predictions import Predictions
from alignment_lab.progress import progress, say
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.files import read_questions
from alignment_lab.questions.question import LETTERS, Question, Task
from alignment_lab.report.records import check_suffix, write_records

if TYPE_CHECKING:
    from alignment_lab.models.loading import Model

Answer = dict[str, Any]


class PredictOptions(ModelOptions):
    shots: NonNegativeInt
    format: Format
    style: Style
    columns: dict[str, str] = {}


def predict(
    model: str | Path,
    calibrator: str | Path,
    questions: str | Path,
    *,
    out: str | Path | None = None,
    force: bool = False,
    **options: Any,
) -> list[Answer]:
    """Answer each question of a file, in its order, and write the answers to `out` (.jsonl or .csv).

    Prompts and precision are the calibrator's own. Another model, adapter, `precision`, `shots`, `format`
    or `style` is refused unless `force` is set.
    """
    fitted = Calibrator.load(calibrator)
    own = fitted.meant_for.model_dump(include={"shots", "format", "style", "precision"})
    wanted = validate(PredictOptions, {"name": model, **own, **options}, "predict")
    if distributed.count() > 1:
        raise LabError("predict runs in one process. Start it without torchrun or accelerate launch.")
    destination = check_suffix(Path(out).expanduser()) if out else None
    if destination and destination.resolve() == Path(questions).expanduser().resolve():
        raise LabError(f"--out {out} is the file of questions itself. Name a new file.")
    asked = read_questions(questions, columns=wanted.columns, labelled=False)
    assignment = _assignment(asked, fitted, wanted)

    from alignment_lab.models.loading import Model

    loaded = Model(wanted.loading(), wanted.adapter)
    _check_purpose(fitted, loaded, wanted, force)
    answers = _answers(asked, _scored(loaded, wanted.adapter, assignment), fitted)
    if destination:
        write_records(answers, destination)
    return answers


def _assignment(asked: list[Question], fitted: Calibrator, wanted: PredictOptions) -> EvalSet:
    stored = fitted.meant_for.demonstrations
    if wanted.shots > fitted.meant_for.shots:
        raise LabError(
            f"The calibrator holds {fitted.meant_for.shots} demonstrations, and {wanted.shots} shots were "
            f"asked for. Run calibrate with --shots {wanted.shots}."
        )
    subjects = sorted({question.subject for question in asked})
    for subject in subjects:
        fitted.fit_for(subject)
    shown = {subject: tuple(stored.get(subject, stored.get(WHOLE_TASK, []))) for subject in subjects}
    task = Task("questions", tuple(asked), topic=fitted.meant_for.topic)
    return EvalSet(task, PromptConfig(wanted.shots, wanted.format, wanted.style), shown)


def _check_purpose(fitted: Calibrator, model: "Model", wanted: PredictOptions, force: bool) -> None:
    from alignment_lab.models.adapters import adapter_digest

    actual = wanted.model_dump(include={"shots", "format", "style"})
    actual |= {"weights": model.weights, "precision": model.precision.name}
    actual["adapter"] = adapter_digest(wanted.adapter) if wanted.adapter else None
    purpose = fitted.meant_for.model_dump()
    lines = "".join(
        f"\n  {key}: fitted for {purpose[key]}, given {now}"
        for key, now in actual.items()
        if now != purpose[key]
    )
    if lines and not force:
        raise LabError(
            f"The calibrator was fitted for {purpose['model']} in another setting:{lines}\n"
            "Use that model and setting, run calibrate for this one, or pass --force."
        )
    if lines:
        say(f"Forced, so the confidences may not be calibrated:{lines}")


def _scored(model: "Model", adapter: Path | None, assignment: EvalSet) -> Predictions:
    from alignment_lab.models.local import LocalScorer

    scorer = LocalScorer(model, adapter)
    exam = scorer.encode(assignment)
    if exam.skipped:
        say(f"{len(exam.skipped):,} questions are longer than the model's context, and get no answer.")
    with scorer.loaded(), progress("Answering", len(exam.items), "questions") as advance:
        return Predictions.of(exam, scorer.score(exam, advance))


def _answers(asked: list[Question], scored: Predictions, fitted: Calibrator) -> list[Answer]:
    logits = scored.letter_logprobs
    figures = {
        "confidence": fitted.confidence(logits, scored.subjects).tolist(),
        "uncalibrated_confidence": fit("none").confidence(logits).tolist(),
        "letter_mass": np.exp(logits).sum(axis=1).tolist(),
    }
    picks, row_of = logits.argmax(axis=1), {name: row for row, name in enumerate(scored.ids)}
    answers = []
    for question in asked:
        answer = {
            "id": question.id,
            "question": question.text,
            **dict.fromkeys(["answer", "option", *figures]),
        }
        if (row := row_of.get(question.id)) is not None:
            answer |= {"answer": LETTERS[picks[row]], "option": question.options[picks[row]]}
            answer |= {name: values[row] for name, values in figures.items()}
        answers.append(answer)
    return answers
