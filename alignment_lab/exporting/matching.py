"""Fitting a calibrator to an exported or a served model, so that its temperature is applied exactly once."""

from collections.abc import Sequence
from pathlib import Path

from alignment_lab.calibration.calibrator import Calibrator
from alignment_lab.calibration.methods import Temperature, temperature_of
from alignment_lab.errors import LabError
from alignment_lab.eval.model_source import AnyModel, ModelSource, OpenModel
from alignment_lab.exporting.record import CALIBRATOR, ExportRecord, file_of, record_of
from alignment_lab.models.probe import ROUNDING, Probe
from alignment_lab.models.scorer import Scorer
from alignment_lab.progress import say
from alignment_lab.questions.question import Question


def load_calibrator(given: str | Path | Calibrator | None, source: ModelSource) -> Calibrator:
    """Read a calibrator from its file or an export's folder. An exported model brings its own."""
    if isinstance(given, Calibrator):
        return given
    if given is not None:
        path = Path(given).expanduser()
        return Calibrator.load(path / CALIBRATOR if (path / CALIBRATOR).is_file() else path)
    name = source.config.name
    # A served name is not looked up on the hub.
    can_look = Path(name).expanduser().is_dir() or not (source.endpoint or source.module is not None)
    if can_look and (own := file_of(name, source.config.revision, CALIBRATOR)):
        return Calibrator.load(own)
    raise LabError(
        f"{name} is not an exported model that can be read here, so it needs --calibrator: one of the files "
        "that calibrate saved or, if an export is being served, that export's folder."
    )


def matched(calibrator: Calibrator, opened: AnyModel, force: bool) -> Calibrator:
    """Return the calibrator as it applies to `opened`, which may be its model exported, served or both."""
    if not isinstance(opened, OpenModel):
        return _for_server(calibrator, opened.scorer, force)
    meant_for, model = calibrator.meant_for, opened.model
    if meant_for.weights == opened.scorer.weights:
        return calibrator
    record = _export_record(opened)
    if record is None or record.tensors != model.tensors:
        return calibrator
    own = file_of(model.name, model.commit, CALIBRATOR)
    if own and meant_for.weights == Calibrator.load(own).meant_for.weights:  # a copy, such as on the hub
        return calibrator.with_meant_for(weights=opened.scorer.weights)
    calibrator = with_folded(calibrator, record.temperature)
    if (meant_for.weights, meant_for.adapter) != (record.source_weights, record.source_adapter):
        return calibrator
    say(f"{model.name} has T = {record.temperature:.4g} in its weights, so that is not applied again.")
    return calibrator.with_meant_for(weights=opened.scorer.weights, adapter=None, adapter_scale=1.0)


def require_foldable_options(opened: AnyModel, questions: Sequence[Question]) -> None:
    """Refuse questions with letters for which an export's temperature is not exact."""
    name, options = opened.scorer.name, max(len(question.options) for question in questions)
    record = _export_record(opened)
    if record and options > record.options:
        raise LabError(
            f"A question has {options} options, and {name} is calibrated for up to {record.options}: its "
            "tokenizer splits the next letter. Use the original model and calibrator."
        )


def _export_record(opened: AnyModel) -> ExportRecord | None:
    """Read an export's record from the model's folder or its hub commit. A served name is not looked up."""
    name, commit = opened.scorer.name, opened.model.commit if isinstance(opened, OpenModel) else None
    return record_of(name, commit) if commit or Path(name).expanduser().is_dir() else None


def with_folded(calibrator: Calibrator, temperature: float) -> Calibrator:
    """Return the calibrator that gives the same probabilities once `temperature` is in the weights."""
    fits = {}
    for subject, fit in calibrator.fits.items():
        if not isinstance(fit, Temperature):
            raise LabError(
                f"This model has a temperature in its weights, and the {calibrator.method} calibrator was "
                "fitted without it. Leave out --calibrator, or use the original model."
            )
        fits[subject] = fit.model_copy(update={"temperature": fit.temperature / temperature})
    probe = calibrator.meant_for.probe
    return calibrator.with_meant_for(probe=probe and probe.with_folded(temperature)).model_copy(
        update={"fits": fits}
    )


def _for_server(calibrator: Calibrator, scorer: Scorer, force: bool) -> Calibrator:
    """Ask the server the calibrator's fixed questions, to learn which weights it has."""
    meant_for, stored = calibrator.meant_for, calibrator.meant_for.probe
    problem = (
        f"The calibrator does not record how {meant_for.model} answers, so a server cannot be checked. If it "
        "has an export, give that folder as --calibrator, or T would be applied twice."
    )
    if stored and (served := Probe.of(scorer, stored.format)):
        distance, temperatures = stored.distance(served), set(map(temperature_of, calibrator.fits.values()))
        if len(temperatures) == 1 and (temperature := temperatures.pop()):
            folded = stored.with_folded(temperature).distance(served)
            if folded < min(distance, ROUNDING):
                say(f"{scorer.name} has T = {temperature:.4g} in its weights, so that is not applied again.")
                calibrator, distance = with_folded(calibrator, temperature), folded
        if distance <= ROUNDING:
            say(f"{scorer.name} answers as the calibrator's model does, within {distance:.3f} in the logits.")
            return _on_server(calibrator, scorer)
        problem = (
            f"{scorer.name} does not answer as {meant_for.model} did when the calibrator was fitted: the "
            f"letters' logits differ by {distance:.2f}, where rounding explains up to {ROUNDING}. Its "
            "weights are others, or are quantised."
        )
    if not force:
        raise LabError(f"{problem}\nRun calibrate with this --endpoint, or pass --force.")
    say(f"Forced, so the confidences may not be calibrated. {problem}")
    return _on_server(calibrator, scorer)


def _on_server(calibrator: Calibrator, scorer: Scorer) -> Calibrator:
    """The answers were compared in place of the digests, which a server does not have."""
    return calibrator.with_meant_for(
        weights=scorer.weights, adapter=None, precision=scorer.precision, tokenizer=None
    )
