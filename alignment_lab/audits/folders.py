"""What a folder of saved weights holds, and whether all of it has been written. No torch is imported."""

import filecmp
import json
import zipfile
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Self

from pydantic import BaseModel, JsonValue
from safetensors import SafetensorError, safe_open

from alignment_lab.storage import read_json

ADAPTER_CONFIG = "adapter_config.json"
TRAINER_STATE = "trainer_state.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MODEL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")

Losses = dict[int, float]
"""A loss at each step at which it was logged."""


class TrainerState(BaseModel):
    """The part of a Trainer's trainer_state.json that an audit reads."""

    global_step: int
    max_steps: int = 0
    best_model_checkpoint: str | None = None
    log_history: list[dict[str, JsonValue]] = []

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return None if the file is missing or cut short. The Trainer writes it last."""
        try:
            return cls.model_validate(json.loads((folder / TRAINER_STATE).read_bytes()))
        except (OSError, ValueError):
            return None

    def logged(self, key: str) -> Losses:
        entries = ((entry.get("step"), entry.get(key)) for entry in self.log_history)
        return {
            step: float(value)
            for step, value in entries
            if isinstance(step, int) and isinstance(value, int | float) and isfinite(value)
        }

    def contradicts(self, other: "TrainerState") -> bool:
        """Whether the two logged different losses at some step, and so come from different trainings."""
        ours, theirs = self.logged("loss"), other.logged("loss")
        return any(ours[step] != theirs[step] for step in ours.keys() & theirs.keys())


@dataclass(frozen=True)
class Checkpoint:
    """An adapter or a whole model in a folder."""

    folder: Path
    step: int | None = None
    """None if nothing records it."""
    is_adapter: bool = False

    @classmethod
    def at(cls, folder: Path, step: int | None) -> Self:
        return cls(folder, step, is_adapter(folder))

    @property
    def label(self) -> str:
        return "the tuned model" if self.step is None else f"step {self.step}"


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def adapter_setting(folder: Path, key: str) -> str | None:
    """Read one value of an adapter's configuration, as text."""
    config = read_json(folder / ADAPTER_CONFIG)
    value = config.get(key) if isinstance(config, dict) else None
    return str(value) if value else None


def holds_weights(folder: Path) -> bool:
    """Whether a model or an adapter has been saved here, or is being saved."""
    names = (ADAPTER_CONFIG, *_ADAPTER_WEIGHTS, *_MODEL_WEIGHTS, "model-*.safetensors", "pytorch_model-*.bin")
    return any(any(folder.glob(name)) for name in names)


def holds_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer_config.json", "tokenizer.json"))


def is_whole(folder: Path) -> bool:
    """Whether the configuration and every file of weights are there, at their full length."""
    try:
        json.loads((folder / (ADAPTER_CONFIG if is_adapter(folder) else "config.json")).read_bytes())
        files = _weight_files(folder)
        return bool(files) and all(map(_has_its_end, files))
    except (OSError, ValueError, LookupError, SafetensorError):
        return False


def same_weights(one: Path, other: Path) -> bool:
    ours, theirs = _weight_files(one), _weight_files(other)
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(filecmp.cmp(*pair, shallow=False) for pair in pairs)


def written_at(folder: Path) -> int:
    return max(file.stat().st_mtime_ns for file in _weight_files(folder))


def _weight_files(folder: Path) -> list[Path]:
    for name in _ADAPTER_WEIGHTS if is_adapter(folder) else _MODEL_WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return [folder / shard for shard in sorted(shards)]
    return []


def _has_its_end(file: Path) -> bool:
    if file.suffix == ".safetensors":
        with safe_open(file, framework="numpy"):  # This checks the file's length against its header.
            return True
    with file.open("rb") as opened:  # Before torch 1.6, a .bin file was a pickle, and not a zip archive.
        return opened.read(1) == b"\x80" or zipfile.is_zipfile(opened)
