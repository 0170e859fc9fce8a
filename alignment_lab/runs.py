"""A run directory: where everything lies, and what may be added to it. docs/runs.md has the layout."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import Any, Literal

import yaml

from alignment_lab import distributed
from alignment_lab.config.prompt import PromptConfig
from alignment_lab.contenders import Checkpoint, Contender, Entry, Training, slug, step_name
from alignment_lab.errors import LabError
from alignment_lab.progress import say
from alignment_lab.storage import locked, read_json, write_json, write_text

FORMAT_VERSION = 1
DEFAULT_ROOT = Path("runs")
CALIBRATIONS = "calibration"
_LIBRARIES = ("alignment-lab", "torch", "transformers", "tokenizers", "peft", "trl", "accelerate", "datasets")
_OWN_NAMES = ("recipe.yaml", "results.json", "report.html", "adapters", "predictions", "figures")
_RESULTS = (
    "recipe.yaml",
    "results.json",
    "report.html",
    "figures",
    "calibration.json",
    "calibrators",
    "rows",
)

Kind = Literal["study", "eval", "calibrate"]


class Run:
    def __init__(self, path: str | Path, kind: Kind | None = None) -> None:
        """Check that `path` may hold a run of this kind or, with no kind, that it is one. Writes nothing."""
        self.path = Path(path).expanduser()
        self._manifest = self.path / "run.json"
        self.about = self._read_about(kind)

    def _read_about(self, kind: Kind | None) -> dict[str, Any]:
        occupied = self.path.is_file() or any((self.path / name).exists() for name in _OWN_NAMES)
        if not self._manifest.is_file():
            if kind is None:
                raise LabError(f"{self.path} is no run directory: it has no run.json. Check the path.")
            if occupied:
                raise LabError(
                    f"{self.path} is no run directory, and a run would overwrite it. Use another --out."
                )
            return {
                "format_version": FORMAT_VERSION,
                "kind": kind,
                "id": uuid.uuid4().hex[:8],
                "basis": {},
                "visits": [],
            }
        about = read_json(self._manifest)
        if about.get("format_version", 0) > FORMAT_VERSION:
            raise LabError(f"{self.path} was written by a later alignment-lab. Upgrade to open it.")
        if about.get("kind") != (kind or about.get("kind", "")):
            raise LabError(f"{self.path} holds the results of another command. Use another folder.")
        return about

    def begin(
        self, command: str, recipe: Mapping[str, Any] | None = None, basis: Mapping[str, Any] | None = None
    ) -> None:
        """Record this visit, and make the directory if it is new.

        `basis` is what the coming figures depend on. Figures with another basis are set aside first.
        """

        def record_visit() -> dict[str, Any]:
            versions = {"python": python_version(), **{name: version(name) for name in _LIBRARIES}}
            time = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
            with self.exclusively():
                about = self._read_about(self.about["kind"])
                if changes := _changes(about["basis"], basis or {}):
                    self._set_aside(len(about["visits"]), changes)
                    about["basis"] = {}
                about["basis"] |= basis or {}
                about["visits"].append({"time": time, "command": command, "versions": versions})
                write_json(self._manifest, about)
                if recipe:
                    write_text(self.path / "recipe.yaml", yaml.safe_dump(dict(recipe), sort_keys=False))
            return about

        self.about = distributed.on_main(record_visit)

    def _set_aside(self, visit: int, changes: str) -> None:
        """Adapters and predictions stay, since each says itself what it is good for."""
        if (self.path / "rows").is_dir():
            folder = self.path / "earlier" / str(visit)
            say(f"The results in {self.path} differ from the coming ones, and move to {folder}:{changes}")
            folder.mkdir(parents=True, exist_ok=True)
            for name in _RESULTS:
                if (self.path / name).exists():
                    (self.path / name).replace(folder / name)

    @contextmanager
    def exclusively(self, contender: Contender | None = None) -> Iterator[None]:
        """Keep other jobs out of one contender's files, or with none, out of the run's own."""
        name = slug(contender.folder.as_posix()) + ".lock" if contender else "lock"
        waiting = f"Waiting for another job, which is working on {contender.label}." if contender else None
        lock = locked(self.path / ".locks" / name, lambda: say(waiting) if waiting else None)
        with lock if distributed.is_main() else nullcontext():
            yield

    def data_file(self, contender: Contender) -> Path:
        return self.path / "data" / f"seed-{contender.seed}" / f"{contender.scheme}.jsonl"

    def adapters_folder(self, contender: Contender) -> Path:
        return self.path / "adapters" / contender.folder

    def checkpoint(self, contender: Contender, step: int) -> Checkpoint:
        return Checkpoint(contender, step, self.adapters_folder(contender) / step_name(step))

    def predictions_file(self, checkpoint: Checkpoint, description: str, key: str) -> Path:
        folder = self.path / "predictions" / checkpoint.of.folder
        return (
            folder
            / (step_name(checkpoint.step) if checkpoint.step else "")
            / f"{slug(description)}-{key}.parquet"
        )

    def studys_copy(self, predictions: Path) -> Path | None:
        """For a calibration inside a study: the study's file of the same scores, if it has one."""
        if self.path.parent.name != CALIBRATIONS:
            return None
        return next(self.path.parent.parent.glob(f"predictions/**/{predictions.name}"), None)

    def trainings(self) -> dict[Contender, Training]:
        """Finished or begun."""
        records = (
            Training(**read_json(path)) for path in sorted(self.path.glob("adapters/*/*/training.json"))
        )
        return {training.contender: training for training in records}

    def record_training(self, training: Training) -> None:
        write_json(self.adapters_folder(training.contender) / "training.json", asdict(training))

    def entries(self) -> list[Entry]:
        """Every contender scored so far, also in an unfinished run, in the order of first scoring."""
        stored = sorted(
            map(read_json, self.path.glob("rows/**/rows.json")), key=lambda each: each["first_scored"]
        )
        return [Entry(Contender(**each["contender"]), each["recipe"], each["rows"]) for each in stored]

    def record_entry(self, entry: Entry) -> None:
        path = self.path / "rows" / entry.contender.folder / "rows.json"
        stored: dict[str, Any] = (
            read_json(path) if path.is_file() else {"first_scored": datetime.now(UTC).isoformat(), "rows": []}
        )
        fresh = {(row["task"], PromptConfig.of(row)) for row in entry.rows}
        kept = [row for row in stored["rows"] if (row["task"], PromptConfig.of(row)) not in fresh]
        write_json(
            path,
            stored
            | {"contender": asdict(entry.contender), "recipe": entry.recipe, "rows": kept + entry.rows},
        )

    def require_same(self, what: str, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        """Results of different settings never share a directory. A swept key is absent from its side."""
        if lines := _changes(stored, wanted):
            raise LabError(
                f"{self.path} holds {what} trained with other settings:{lines}\n"
                "Use another --out (with make: OUT=...), or restore those settings."
            )


def _changes(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """A line for each key that both have, with different values."""
    differing = [key for key, value in wanted.items() if stored.get(key, value) != value]
    return "".join(f"\n  {key}: was {stored[key]}, is now {wanted[key]}" for key in differing)


def new_folder(command: str) -> Path:
    """Where results go when no --out is given, so that nothing is reused and nothing is lost."""
    return distributed.on_main(
        lambda: DEFAULT_ROOT / f"{command}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
    )
