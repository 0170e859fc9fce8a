"""A run directory: where everything lies, and what may be added to it. docs/runs.md has the layout."""

import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import Any, Literal

import yaml

from alignment_lab.data_gen.schemes import BASE
from alignment_lab.errors import LabError
from alignment_lab.recipe import Recipe
from alignment_lab.storage import read_json, write_json, write_text

FORMAT_VERSION = 1
DEFAULT_ROOT = Path("runs")
_LIBRARIES = ("alignment-lab", "torch", "transformers", "tokenizers", "peft", "trl", "accelerate", "datasets")
_OWN_NAMES = ("recipe.yaml", "results.json", "report.html", "adapters", "predictions", "figures")
_STEP_FOLDER = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class Checkpoint:
    """The base model, or the base model with one adapter."""

    scheme: str = BASE
    seed: int | None = None
    step: int | None = 0
    adapter: Path | None = None

    @classmethod
    def in_folder(cls, adapter: Path) -> "Checkpoint":
        """Named by its study if it lies in one, and otherwise after its folder."""
        adapter = adapter.expanduser().resolve()
        record, step = adapter.parent / "training.json", _STEP_FOLDER.fullmatch(adapter.name)
        if not (step and record.is_file()):
            return cls("adapter" if adapter.name == BASE else adapter.name, None, None, adapter)
        training = Training(**read_json(record))
        return cls(training.scheme, training.seed, int(step[1]), adapter)


@dataclass(frozen=True)
class Training:
    """The record of one finished scheme and seed. Checkpoints without it are not used."""

    scheme: str
    seed: int
    steps: list[int]
    """Those with a checkpoint. The last is the final one."""
    settings: dict[str, Any]
    """What all schemes of a run have in common."""
    identity: dict[str, Any]
    log: list[dict[str, float]]


class Run:
    def __init__(self, path: str | Path, kind: Literal["study", "eval"]) -> None:
        """Checks that `path` may be used. Nothing is written until `begin`."""
        self.path = Path(path).expanduser()
        self._manifest = self.path / "run.json"
        if self._manifest.is_file():
            self.about = read_json(self._manifest)
        elif self.path.is_file() or any((self.path / name).exists() for name in _OWN_NAMES):
            raise LabError(
                f"{self.path} is no run directory, and a run would overwrite it. Use another --out."
            )
        else:
            self.about = {
                "format_version": FORMAT_VERSION,
                "kind": kind,
                "id": uuid.uuid4().hex[:8],
                "visits": [],
            }
        if self.about.get("format_version", 0) > FORMAT_VERSION:
            raise LabError(f"{self.path} was written by a later alignment-lab. Upgrade to open it.")
        if self.about.get("kind") != kind:
            raise LabError(f"{self.path} holds the results of another command. Use another --out.")

    def begin(self, recipe: Recipe | None = None) -> None:
        versions = {"python": python_version(), **{name: version(name) for name in _LIBRARIES}}
        self.about["visits"].append({"time": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", "versions": versions})
        write_json(self._manifest, self.about)
        if recipe:
            write_text(
                self.path / "recipe.yaml", yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False)
            )

    def data_file(self, scheme: str, seed: int) -> Path:
        return self.path / "data" / f"seed-{seed}" / f"{scheme}.jsonl"

    def job_folder(self, scheme: str, seed: int) -> Path:
        return self.path / "adapters" / scheme / f"seed-{seed}"

    def adapter_folder(self, scheme: str, seed: int, step: int) -> Path:
        return self.job_folder(scheme, seed) / f"step-{step:04d}"

    def predictions_file(self, checkpoint: Checkpoint, description: str, key: str) -> Path:
        folder = self.path / "predictions" / slug(checkpoint.scheme)
        if checkpoint.seed is not None:
            folder = folder / f"seed-{checkpoint.seed}" / f"step-{checkpoint.step:04d}"
        return folder / f"{slug(description)}-{key}.parquet"

    def trainings(self) -> Iterator[Training]:
        for path in sorted(self.path.glob("adapters/*/seed-*/training.json")):
            yield Training(**read_json(path))

    def record(self, training: Training) -> None:
        write_json(self.job_folder(training.scheme, training.seed) / "training.json", asdict(training))

    def require_same(self, what: str, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        """Results of different settings never share a directory."""
        changed = [key for key, value in wanted.items() if stored.get(key) != value]
        if changed:
            lines = "".join(f"\n  {key}: was {stored.get(key)}, is now {wanted[key]}" for key in changed)
            raise LabError(
                f"{self.path} holds {what} trained with other settings:{lines}\n"
                "Use another --out (with make: OUT=...), or restore those settings."
            )


def slug(text: str) -> str:
    """`text` as part of a file name."""
    return re.sub(r"[^\w.+-]+", "_", text).strip("._")[:80] or "_"
