"""`alignment-lab predict`: answers to unlabelled questions, each with its calibrated confidence."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, JsonValue

from alignment_lab import distributed
from alignment_lab.calibration.answering import Answerer
from alignment_lab.calibration.calibrator import Calibrator, MeantFor
from alignment_lab.config.keywords import PathLike, config_of
from alignment_lab.config.prompt import Format, PromptConfig, Style
from alignment_lab.config.recipe import Device, Precision
from alignment_lab.config.schema import Config
from alignment_lab.errors import LabError
from alignment_lab.eval.evaluator import model_fingerprint
from alignment_lab.eval.model_source import AnyModel, ModelSource
from alignment_lab.exporting.matching import load_calibrator, matched, require_foldable_options
from alignment_lab.models.endpoint import SERVED
from alignment_lab.progress import say
from alignment_lab.questions.tasks import QuestionSource, read_questions
from alignment_lab.report.answers import Answers, answers_destination
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.storage import locked, remove

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_COMMIT_LENGTH = 40


class _Prompt(Config):
    shots: Annotated[int, Field(ge=0)]
    format: Format
    style: Style


def predict(
    model: "PathLike | PreTrainedModel",
    calibrator: PathLike | Calibrator | None = None,
    questions: QuestionSource | None = None,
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

    `questions` is a file, a DataFrame, a Dataset or a list of dicts, and needs no answers. The prompt, the
    precision and the adapter's scale are those that the calibrator was fitted with. Another model or setting
    is refused, unless `force` is set. With `out`, a job that was killed goes on where it stopped.
    An exported model brings its own calibrator.
    """
    keywords = locals().copy()
    if questions is None:
        raise LabError("There is nothing to answer. Pass questions=.")
    fitted = load_calibrator(calibrator, ModelSource.of(model, keywords, "predict"))
    meant_for = fitted.meant_for
    given = {name: value for name, value in keywords.items() if value is not None}
    prompt = PromptConfig(**config_of(_Prompt, meant_for.model_dump() | given, "predict").model_dump())
    source = as_when_fitted(keywords, "predict", meant_for, precision)
    if distributed.count() > 1:
        raise LabError("predict runs in one process. Start it without torchrun or accelerate launch.")
    destination = answers_destination(out) if out else None
    asked = read_questions(questions, columns=columns, encoding=encoding, labelled=False)
    answerer = Answerer(fitted, prompt, asked)

    opened = source.open_any()
    applying = matched(fitted, opened, force)
    _require_fitted_for(opened, prompt, applying.meant_for, force)
    require_foldable_options(opened, asked)
    answerer = replace(answerer, calibrator=fitted.model_copy(update={"fits": applying.fits}))
    if fitted.threshold and fitted.threshold.confidence is None:
        say("The calibrator's labels supported no threshold, so every answer is marked `abstain`.")
    if destination:
        return _answer_into(destination, answerer, opened)
    return Answers(answerer.answer(opened.scorer))


def _answer_into(destination: Path, answerer: Answerer, opened: AnyModel) -> Answers:
    """Save each part in a folder beside `destination`, which appears only when all are done."""
    folder = destination.with_name(f".{destination.name}.unfinished")
    with locked(folder / "lock", lambda: say(f"Waiting for another job, which is writing {destination}.")):
        opened.resume_in(folder, answerer.prompt.format)
        answers = Answers(answerer.answer(opened.scorer, folder))
        answers.save(destination)
        remove(folder)
    return answers


def as_when_fitted(
    keywords: dict[str, Any], command: str, meant_for: MeantFor, precision: Precision | None
) -> ModelSource:
    """Take the calibrator's adapter scale, precision and hub commit, unless the command was given others."""
    if keywords["adapter"] and keywords["adapter_scale"] is None:
        keywords = keywords | {"adapter_scale": meant_for.adapter_scale}
    if keywords["adapter_scale"] in (0, "0") and meant_for.adapter is None:  # That is the base model itself.
        keywords = keywords | {"adapter": None, "adapter_scale": None}
    source = ModelSource.of(keywords["model"], keywords, command)
    config = source.config
    from_hub = config.name == meant_for.model and len(meant_for.weights) == _COMMIT_LENGTH
    changes = {
        "precision": precision or ("auto" if meant_for.precision == SERVED else meant_for.precision),
        "revision": config.revision or (meant_for.weights if from_hub else None),
    }
    return source if source.module is not None else replace(source, config=config.model_copy(update=changes))


def _require_fitted_for(opened: AnyModel, prompt: PromptConfig, meant_for: MeantFor, force: bool) -> None:
    settings: dict[str, JsonValue] = {"shots": prompt.shots, "format": prompt.format, "style": prompt.style}
    settings["precision"] = opened.precision
    actual = model_fingerprint(opened.scorer, prompt.style == "chat") | Fingerprint(settings)
    if diff := meant_for.fingerprint.diff(actual):
        lines = diff.lines("fitted for", "given")
        if not force:
            raise LabError(
                f"The calibrator was fitted for {meant_for.model} in another setting:{lines}\n"
                "Use that model and setting, run calibrate for this one, or pass --force."
            )
        say(f"Forced, so the confidences may not be calibrated:{lines}")
