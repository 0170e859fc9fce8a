"""`alignment-lab export`: a model with its adapter merged and its temperature folded into the weights."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from alignment_lab import distributed
from alignment_lab.calibration.answering import Answerer
from alignment_lab.calibration.calibrator import WHOLE_TASK, Calibrator
from alignment_lab.calibration.methods import temperature_of
from alignment_lab.commands.predict import as_when_fitted
from alignment_lab.config.keywords import PathLike
from alignment_lab.config.prompt import PromptConfig
from alignment_lab.config.recipe import Device
from alignment_lab.errors import LabError
from alignment_lab.eval.evaluator import model_fingerprint
from alignment_lab.eval.metrics import Floats
from alignment_lab.eval.model_source import OpenModel
from alignment_lab.exporting.client_prompt import ClientPrompt
from alignment_lab.exporting.record import CARD, require_replaceable
from alignment_lab.models import probe
from alignment_lab.models.endpoint import SERVED
from alignment_lab.questions.question import Question
from alignment_lab.storage import replacing

_INSTEAD = "Use predict with this calibrator, or export"


@dataclass(frozen=True)
class Exported:
    path: Path
    temperature: float
    difference: float
    """The largest difference of a probability from `predict`'s, after reloading in stock transformers."""

    def text(self) -> str:
        return (
            f"Exported with T = {self.temperature:.4g} in the weights. Reloaded in transformers, it equals "
            f"predict within {max(self.difference, 1e-7):.0e}.\n"
            f"Model: {self.path}\nPrompt and client: {self.path / CARD}"
        )


def export(
    model: PathLike,
    calibrator: PathLike | Calibrator,
    out: PathLike,
    *,
    adapter: PathLike | None = None,
    adapter_scale: float | None = None,
    revision: str | None = None,
    device: Device = "cpu",
    trust_remote_code: bool = False,
) -> Exported:
    """Write `out` as an ordinary Hugging Face folder, whose letter probabilities are calibrated.

    `model` and `adapter` are those that the calibrator was fitted for, and it must hold one temperature.
    The weights are merged and saved in fp32. Nothing is written unless, reloaded, they agree with `predict`.
    """
    keywords = locals().copy()
    fitted = calibrator if isinstance(calibrator, Calibrator) else Calibrator.load(calibrator)
    meant_for, temperature = fitted.meant_for, _foldable_temperature(fitted)
    if not isinstance(model, str | Path):
        raise LabError("export changes the weights, so it loads its own copy. Give a hub name or a folder.")
    if distributed.count() > 1:
        raise LabError("export runs in one process. Start it without torchrun or accelerate launch.")
    source = as_when_fitted(keywords, "export", meant_for, "fp32")
    folder = _destination(out, model)

    from alignment_lab.exporting.exporter import Exporter  # This imports torch.

    opened = source.open()
    _require_fitted_for(opened, fitted)
    prompt = ClientPrompt.of(meant_for, opened.model.tokenizer)
    questions, expected = _predicted(opened, fitted, prompt)
    fitted = _with_probe(fitted, opened)
    with replacing(folder) as draft:
        exporter = Exporter(source, opened, fitted, temperature, prompt)
        difference = exporter.write(draft, folder.name, questions, expected)
        require_replaceable(folder)  # A large model takes long enough for files to be added meanwhile.
    return Exported(Path(out).expanduser(), temperature, difference)


def _foldable_temperature(calibrator: Calibrator) -> float:
    precision = calibrator.meant_for.precision
    if WHOLE_TASK not in calibrator.fits:
        raise LabError(
            "This calibrator has a fit for each subject, and weights can hold only one temperature. "
            f"{_INSTEAD} one that was fitted without --per-subject."
        )
    if (temperature := temperature_of(calibrator.fits[WHOLE_TASK])) is None:
        raise LabError(
            f"{calibrator.method} is not a temperature, so it cannot be folded into weights. "
            f"{_INSTEAD} that of a method such as temperature or undo."
        )
    if calibrator.meant_for.weights.startswith(SERVED):
        raise LabError(
            "This calibrator was fitted through --endpoint, so it does not identify the weights to export. "
            "Run calibrate on the model's own files."
        )
    if precision not in ("fp32", "bf16", "fp16"):
        raise LabError(
            f"This calibrator was fitted on weights quantised as {precision}, into which nothing can be "
            "merged or folded exactly. Run calibrate with --precision bf16 or fp32 on a checkpoint that is "
            "not quantised, and export that calibrator."
        )
    return temperature


def _destination(out: PathLike, model: PathLike) -> Path:
    folder = Path(out).expanduser().resolve()
    if folder in (Path(model).expanduser().resolve(), Path.cwd()):
        raise LabError(f"--out {out} is the model's own folder or the current one. Give it a new folder.")
    require_replaceable(folder)
    return folder


def _require_fitted_for(opened: OpenModel, calibrator: Calibrator) -> None:
    meant_for = calibrator.meant_for
    if quantization := opened.model.precision.quantization:
        raise LabError(
            f"{opened.model.name} is stored quantised as {quantization}, so nothing can be merged or folded "
            "into it exactly. Calibrate and export a checkpoint that is not quantised."
        )
    actual = model_fingerprint(opened.scorer, meant_for.style == "chat").without("precision")
    if diff := meant_for.fingerprint.diff(actual):
        raise LabError(
            f"The calibrator was fitted for {meant_for.model} in another setting:"
            f"{diff.lines('fitted for', 'given')}\nGive that model and adapter, or run calibrate for these."
        )


def _with_probe(calibrator: Calibrator, opened: OpenModel) -> Calibrator:
    """Add the answers by which a server is recognised, if the calibrator is too old to have them."""
    meant_for = calibrator.meant_for
    if meant_for.probe:
        return calibrator
    with opened.scorer.loaded():
        return calibrator.with_meant_for(probe=probe.Probe.of(opened.scorer, meant_for.format))


def _predicted(
    opened: OpenModel, calibrator: Calibrator, prompt: ClientPrompt
) -> tuple[list[Question], list[Floats]]:
    """Return some questions with the probabilities that `predict` gives them. One uses every letter."""
    meant_for, letters = calibrator.meant_for, len(prompt.letter_ids)
    numbers = Question("numbers", "Which is nine?", tuple(map(str, range(letters))), 0)
    questions = [
        replace(each, options=each.options[:letters], subject=WHOLE_TASK)
        for each in (*probe.QUESTIONS, numbers)
    ]
    config = PromptConfig(meant_for.shots, meant_for.format, meant_for.style)
    answerer = Answerer(calibrator, config, questions)
    fitting = opened.scorer.encode(answerer.eval_set(questions)).items
    ids = {item.question.id for item in fitting if item.shots == prompt.shots}
    if not (whole := [question for question in questions if question.id in ids]):
        raise LabError(
            f"With {meant_for.shots} demonstrations the prompt is too long for {opened.model.name}, so a "
            "client could not send it. Run calibrate with fewer --shots."
        )
    answers = replace(answerer, questions=whole).answer(opened.scorer)
    return whole, [np.array(answer["probabilities"]) for answer in answers]
