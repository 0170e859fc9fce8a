"""What a study compares, and the records that a run directory keeps of each."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alignment_lab.data_gen.schemes import BASE
from alignment_lab.hashing import digest
from alignment_lab.storage import read_json

_STEP_FOLDER = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class Contender:
    """One thing that a study compares: the base model, a scheme with a seed, or one of several models."""

    scheme: str = BASE
    seed: int | None = None
    variant: dict[str, Any] = field(default_factory=dict, hash=False)
    """The values of the swept keys that bear on it."""
    family: str | None = None
    stage: str | None = None

    @property
    def name(self) -> str:
        values = (f"{key.rpartition('.')[2]}={value}" for key, value in self.variant.items())
        return " ".join([f"{self.family} {self.stage}" if self.family else self.scheme, *values])

    @property
    def label(self) -> str:
        return self.name if self.seed is None else f"{self.name} seed {self.seed}"

    @property
    def folder(self) -> Path:
        """Below adapters/, predictions/ and the like."""
        name = slug(self.name)
        if name != self.name:  # so that names which read alike as file names stay apart
            name += f"-{digest(self.name, self.variant)[:6]}"
        return Path(name) if self.seed is None else Path(name, f"seed-{self.seed}")

    def labels(self) -> dict[str, Any]:
        """What its rows say of it."""
        stage = {"family": self.family, "stage": self.stage} if self.family else {}
        return {**stage, "scheme": self.scheme, "seed": self.seed, "variant": self.variant}


@dataclass(frozen=True)
class Checkpoint:
    """A model as it is, or with one adapter."""

    of: Contender = Contender()
    step: int | None = 0
    adapter: Path | None = None

    @classmethod
    def in_folder(cls, adapter: Path | None) -> "Checkpoint":
        """Named by its study if it lies in one, and otherwise after its folder."""
        if adapter is None:
            return cls()
        adapter = adapter.expanduser().resolve()
        step, training = _STEP_FOLDER.fullmatch(adapter.name), training_of(adapter)
        if step and training:
            return cls(training.contender, int(step[1]), adapter)
        return cls(Contender("adapter" if adapter.name == BASE else adapter.name), None, adapter)


@dataclass(frozen=True)
class Training:
    """The record of one scheme and seed, written at its first step and again after its last."""

    scheme: str
    seed: int
    variant: dict[str, Any]
    settings: dict[str, Any]
    """The recipe's keys that all schemes of a run have in common."""
    identity: dict[str, Any]
    """Digests of its model and its tokens, and its scheme."""
    questions: list[str]
    """The marks of the questions it may train on, which it is never scored on. Empty for word picking."""
    steps: list[int] = field(default_factory=list)
    """Those with a checkpoint, the last being the final one. Empty until training has finished."""
    log: list[dict[str, float]] = field(default_factory=list)

    @property
    def contender(self) -> Contender:
        return Contender(self.scheme, self.seed, self.variant)


@dataclass(frozen=True)
class Entry:
    """All the result rows of one contender, for every task and setting that it has been scored in."""

    contender: Contender
    recipe: dict[str, Any]
    """With this contender's values for the swept keys. For `eval` and `calibrate`, their options."""
    rows: list[dict[str, Any]]


def trained_marks(adapter: Path | None) -> list[str]:
    """Known only while an adapter lies in its study."""
    training = adapter and training_of(adapter.expanduser().resolve())
    return training.questions if training else []


def training_of(adapter: Path) -> Training | None:
    record = adapter.parent / "training.json"
    return Training(**read_json(record)) if record.is_file() else None


def step_name(step: int) -> str:
    return f"step-{step:04d}"


def slug(text: str) -> str:
    """`text` as part of a file name."""
    return re.sub(r"[^\w.+=-]+", "_", text).strip("._")[:80] or "_"
