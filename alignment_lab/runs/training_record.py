"""What is kept about each training: its settings, its base model, its questions and its log."""

from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, JsonValue

from alignment_lab.runs import format_1, layout
from alignment_lab.runs.fingerprint import Diff, Fingerprint
from alignment_lab.runs.model_ref import BASE, ModelRef, short_name
from alignment_lab.storage import stored_json, write_json

OF_ONE_SEED = ("seed", "training tokens")
"""The parts of a training's fingerprint that differ between the seeds of one scheme."""
_OF_THE_MODEL = ("model weights", "model precision", "tokenizer", "chat template")


class TrainingRecord(BaseModel):
    """One scheme with one seed. It is written at the first step, and again after the last."""

    model_config = ConfigDict(frozen=True)

    format_version: int = layout.FORMAT_VERSION
    scheme: str
    seed: int
    variant: dict[str, JsonValue]
    model: str
    tensors: str | None
    """A digest that is equal for every copy of the base model's weights. Format 1 has none."""
    parts: dict[str, JsonValue]
    """Those of the fingerprint."""
    questions: list[str]
    """Hashes of the questions that training reached or, until it has finished, may reach."""
    steps: list[int] = []
    """The steps that have a checkpoint. The list is empty until training has finished."""
    log: list[dict[str, int | float]] = []

    @classmethod
    def load(cls, path: Path) -> Self:
        with stored_json(path, layout.FORMAT_VERSION) as content:
            record = cls.model_validate(format_1.training(content))
            if "model weights" not in record.parts or (
                path.name == layout.ADAPTER_TRAINING and not record.steps
            ):
                raise ValueError("it names no base model or no step")
            return record

    @classmethod
    def of_adapter(cls, adapter: Path) -> Self | None:
        """The record of one checkpoint, whose own step is the only one listed. None if it is not ours."""
        adapter = adapter.expanduser().resolve()
        if (adapter / layout.ADAPTER_TRAINING).is_file():
            return cls.load(adapter / layout.ADAPTER_TRAINING)
        step, beside = layout.step_of(adapter), adapter.parent / layout.TRAINING
        return cls.load(beside).model_copy(update={"steps": [step]}) if step and beside.is_file() else None

    def save(self, path: Path) -> None:
        write_json(path, self.model_dump(mode="json"))

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.parts)

    @property
    def ref(self) -> ModelRef:
        """The model at its last checkpoint."""
        step = self.steps[-1] if self.steps else None
        return ModelRef(
            self.model, self.scheme, self.seed, self.variant, step=step, training=self.fingerprint
        )

    def conflicts(self, other: "TrainingRecord") -> Diff:
        """What keeps two trainings from being part of one study.

        They may differ in their scheme, their seed and the swept keys, and in what follows from those.
        """
        swept = {
            key for key in self.variant | other.variant if self.variant.get(key) != other.variant.get(key)
        }
        free = [*swept]
        if any(key.startswith("model.") for key in swept):
            free += _OF_THE_MODEL
        if self.scheme != other.scheme:
            free += ["scheme", "starting scheme"]
        if (self.scheme, self.seed, self.variant) != (other.scheme, other.seed, other.variant):
            free += OF_ONE_SEED
        return self.fingerprint.without(*free).diff(other.fingerprint)


def model_ref(model: str, adapter: Path | None) -> ModelRef:
    """Name a model that a user gave: by its record if we trained it, and otherwise after its folder."""
    if adapter is None:
        return ModelRef(model, alias=short_name(model))
    adapter = adapter.expanduser().resolve()
    if record := TrainingRecord.of_adapter(adapter):
        # With the step among the parts, other checkpoints of this scheme are not taken for further seeds.
        at_step = record.fingerprint | Fingerprint({"step": record.steps[-1]})
        return replace(record.ref, model=model, adapter=adapter, training=at_step)
    return ModelRef(model, "adapter" if adapter.name == BASE else adapter.name, step=None, adapter=adapter)


def trained_hashes(adapter: Path | None) -> list[str]:
    """Hashes of the questions that an adapter is known to have been trained on."""
    record = TrainingRecord.of_adapter(adapter) if adapter else None
    return record.questions if record else []
