"""`alignment-lab predict`: answers to unlabelled questions, each with its calibrated confidence."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field, JsonValue

from alignment_lab import distributed
from alignment_lab.calibration.calibrator import WHOLE_TASK, Calibrator, MeantFor
from alignment_lab.config.keywords import Device, PathLike, Precision, config_of
from alignment_lab.config.prompt import Format, PromptConfig, Style
from alignment_lab.config.schema import Config
from alignment_lab.errors import LabError
from alignment_lab.eval.evaluator import model_fingerprint
from alignment_lab.eval.model_source import ModelSource, OpenModel
from alignment_lab.eval.predictions import Predictions
from alignment_lab.progress import progress, say
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.question import LETTERS, Question, Task
from alignment_lab.questions.tasks import QuestionSource, read_questions
from alignment_lab.report.answers import Answers, answers_destination
from alignment_lab.runs.fingerprint import Fingerprint

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_COMMIT_LENGTH = 40


class _Prompt(Config):
    shots: Annotated[int, Field(ge=0)]
    format: Format
    style: Style


def predict(
    model: "PathLike | PreTrainedModel",
    calibrator: PathLike | Calibrator,
    questions: QuestionSource,
    *,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    adapter: PathLike | None = None,
    adapter_scale: float | None = None,
    endpoint: str | None = None,
    out: PathLike | None = None,
    force: bool = False,
    shots: int | None = None,
    format: Format | None = None,
    style: Style | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    device: Device = "auto",
    precision: Precision | None = None,
    max_length: int | None = None,
    token_budget: int | None = None,
    trust_remote_code: bool = False,
) -> Answers:
    """Answer each question with its calibrated confidence, and write the answers to `out` (.jsonl or .csv).

    `questions` is a file, a DataFrame, a Dataset or a list of dicts, and needs no answers. The prompt and the
    precision are those that the calibrator was fitted with. Another model or setting is refused, unless
    `force` is set.
    """
    keywords = locals().copy()
    fitted = calibrator if isinstance(calibrator, Calibrator) else Calibrator.load(calibrator)
    meant_for = fitted.meant_for
    given = {name: value for name, value in keywords.items() if value is not None}
    prompt = PromptConfig(**config_of(_Prompt, meant_for.model_dump() | given, "predict").model_dump())
    source = _as_when_fitted(ModelSource.of(model, keywords, "predict"), meant_for, precision)
    if distributed.count() > 1:
        raise LabError("predict runs in one process. Start it without torchrun or accelerate launch.")
    destination = answers_destination(out) if out else None
    asked = read_questions(questions, columns=columns, encoding=encoding, labelled=False)
    eval_set = _eval_set(asked, fitted, prompt)

    opened = source.open()
    _require_fitted_for(opened, prompt, meant_for, force)
    answers = _answers(asked, fitted.apply(_score(opened, eval_set)))
    if destination:
        answers.save(destination)
    return answers


def _as_when_fitted(source: ModelSource, meant_for: MeantFor, precision: Precision | None) -> ModelSource:
    """Load in the calibrator's precision and, for its own hub model, at its commit, unless told otherwise."""
    config = source.config
    from_hub = config.name == meant_for.model and len(meant_for.weights) == _COMMIT_LENGTH
    changes = {
        "precision": precision or meant_for.precision,
        "revision": config.revision or (meant_for.weights if from_hub else None),
    }
    return source if source.module is not None else replace(source, config=config.model_copy(update=changes))


def _eval_set(asked: Sequence[Question], fitted: Calibrator, prompt: PromptConfig) -> EvalSet:
    meant_for = fitted.meant_for
    if prompt.shots > meant_for.shots:
        raise LabError(
            f"The calibrator holds {meant_for.shots} demonstrations, and {prompt.shots} shots were "
            f"asked for. Run calibrate with --shots {prompt.shots}."
        )
    stored, shown = meant_for.demonstrations, {}
    for subject in sorted({question.subject for question in asked}):
        fitted.fit_for(subject)
        shown[subject] = tuple(stored.get(subject, stored.get(WHOLE_TASK, [])))
    instruction = meant_for.task_instruction()
    questions = tuple(question.with_instruction(instruction) for question in asked)
    return EvalSet(
        Task("questions", questions, topic=meant_for.topic, wording=meant_for.wording), prompt, shown
    )


def _require_fitted_for(opened: OpenModel, prompt: PromptConfig, meant_for: MeantFor, force: bool) -> None:
    settings: dict[str, JsonValue] = {"shots": prompt.shots, "format": prompt.format, "style": prompt.style}
    settings["precision"] = opened.model.precision.name
    actual = model_fingerprint(opened.scorer, prompt.style == "chat") | Fingerprint(settings)
    if diff := meant_for.fingerprint.diff(actual):
        lines = diff.lines("fitted for", "given")
        if not force:
            raise LabError(
                f"The calibrator was fitted for {meant_for.model} in another setting:{lines}\n"
                "Use that model and setting, run calibrate for this one, or pass --force."
            )
        say(f"Forced, so the confidences may not be calibrated:{lines}")


def _score(opened: OpenModel, eval_set: EvalSet) -> Predictions:
    scorer = opened.scorer
    encoded = scorer.encode(eval_set)
    if encoded.skipped:
        say(f"{len(encoded.skipped):,} questions are longer than the model's context, and get no answer.")
    with scorer.loaded(), progress("Answering", len(encoded.items), "questions") as advance:
        return Predictions.of(opened.ref, encoded, scorer.score(encoded, advance), Fingerprint())


def _answers(asked: Sequence[Question], calibrated: Predictions) -> Answers:
    """A question that was too long for the model keeps its row, with nothing in it."""
    scores = calibrated.scores
    columns = {
        "confidence": scores.confidence.tolist(),
        "uncalibrated_confidence": replace(scores, calibrated=None).normalized_confidence.tolist(),
        "letter_mass": np.exp(scores.letter_logprobs).sum(axis=1).tolist(),
    }
    row_of, answers = {name: row for row, name in enumerate(calibrated.ids)}, Answers()
    for question in asked:
        answer = {
            "id": question.id,
            "question": question.text,
            **dict.fromkeys(["answer", "option", *columns]),
        }
        if (row := row_of.get(question.id)) is not None:
            picked = scores.predicted[row]
            answer |= {"answer": LETTERS[picked], "option": question.options[picked]}
            answer |= {name: values[row] for name, values in columns.items()}
        answers.append(answer)
    return answers
