"""A run directory: where everything lies, and what may be added to it."""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from itertools import count
from pathlib import Path
from platform import python_version
from typing import Any, Literal

import yaml
from pydantic import BaseModel, Field, JsonValue

from alignment_lab import distributed
from alignment_lab.config.prompt import PromptConfig
from alignment_lab.config.recipe import ModelConfig
from alignment_lab.errors import LabError
from alignment_lab.progress import say
from alignment_lab.runs import format_1, layout
from alignment_lab.runs.fingerprint import Diff, Fingerprint
from alignment_lab.runs.model_ref import ModelRef, slug
from alignment_lab.runs.training_record import TrainingRecord
from alignment_lab.storage import locked, move, read_json, stored_json, write_json, write_text

DEFAULT_ROOT = Path("runs")
_LIBRARIES = ("alignment-lab", "torch", "transformers", "tokenizers", "peft", "trl", "accelerate", "datasets")
_SHOWN = (layout.RESULTS, layout.CHANGES, layout.REPORT)
_OF_A_KIND = {"study": [layout.RECIPE], "calibrate": [layout.CALIBRATION_CASES], "audit": [layout.AUDIT]}
_WRITTEN = (
    *(*_SHOWN, layout.RECIPE, layout.CALIBRATION_CASES, layout.CALIBRATORS, layout.FIGURES, layout.ROWS),
    *(layout.AUDIT, "adapters", "predictions", "data/seed-*"),
)
_IN_EVERY_ROW = ("task", "final", "predictions", "fingerprint", "n_trained", *asdict(PromptConfig()))

Kind = Literal["study", "eval", "calibrate", "audit"]


class Visit(BaseModel):
    """One command that worked in the directory."""

    time: str
    command: str
    versions: dict[str, str]


class Manifest(BaseModel):
    """The content of run.json."""

    format_version: int = layout.FORMAT_VERSION
    kind: Kind
    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:8])
    fingerprint: dict[str, JsonValue] = {}
    """What all the results in the directory depend on."""
    revisions: dict[str, str] = {}
    """The commit of each hub model, as it was when the run first used it."""
    visits: list[Visit] = []


@dataclass(frozen=True)
class StoredRows:
    """The content of one model's rows.json. `eval/results.py` gives the rows their type."""

    path: Path
    model: ModelRef
    config: Mapping[str, JsonValue]
    """The recipe with this model's values for the swept keys, or the options of `eval` or `calibrate`."""
    rows: Sequence[Mapping[str, Any]]
    first_scored: str


class Run:
    def __init__(self, path: str | Path, kind: Kind | None = None) -> None:
        """Check that `path` may hold a run of this kind or, with no kind, that it holds one."""
        self.path = Path(path).expanduser()
        self.manifest = self._read_manifest(kind)
        self._fingerprint = Fingerprint()
        self._recipe: Mapping[str, Any] | None = None

    @property
    def kind(self) -> Kind:
        return self.manifest.kind

    def begin(
        self, command: str, fingerprint: Fingerprint | None = None, recipe: Mapping[str, Any] | None = None
    ) -> None:
        """Record the command, and make the directory if it is new.

        `fingerprint` is what the coming results depend on. Results that do not match it move to earlier/.
        """
        version_part = Fingerprint({"format of the run directory": layout.FORMAT_VERSION})
        self._fingerprint, self._recipe = version_part | (fingerprint or Fingerprint()), recipe

        def record_visit() -> Manifest:
            time = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
            visit = Visit(time=time, command=command, versions=library_versions())
            with self._updating() as manifest:
                manifest.visits.append(visit)
                self._write_recipe()
            return manifest

        self.manifest = distributed.on_main(record_visit)

    def revision_of(self, name: str, revision: str | None) -> str | None:
        """The commit that this run first used for a hub model, or else `revision` itself."""
        return self.manifest.revisions.get(_revision_key(name, revision), revision)

    def first_commit(self, config: ModelConfig, commit: str) -> str:
        """The commit that this run first used for a hub model. If it is new to the run, that is `commit`."""
        return self.manifest.revisions.setdefault(_revision_key(config.name, config.revision), commit)

    def expect(self, fingerprint: Fingerprint) -> None:
        """Add to what the coming results depend on, once more of it is known."""
        self._fingerprint |= fingerprint

    def locked(self, model: ModelRef | None = None) -> AbstractContextManager[object]:
        """Keep other jobs out of one model's files or, with no model, out of the run's own."""
        if model is None:
            return self._lock("lock")
        return self._lock(slug(model.folder.as_posix()) + ".lock", model.label)

    def alone(self) -> AbstractContextManager[object]:
        """Take turns with the other jobs that ask for this, in a directory that holds one model's results."""
        return self._lock("turn", str(self.path))

    def data_file(self, model: ModelRef) -> Path:
        return self.path / "data" / f"seed-{model.seed}" / f"{model.scheme}.jsonl"

    def adapters_folder(self, model: ModelRef) -> Path:
        return self.path / "adapters" / model.folder

    def predictions_file(self, model: ModelRef, description: str, key: str) -> Path:
        step = layout.step_name(model.step) if model.step else ""
        return self.path / "predictions" / model.folder / step / f"{slug(description)}-{key}.parquet"

    def copy_in_study(self, predictions: Path) -> Path | None:
        """For a calibration inside a study, find the study's file of the same scores."""
        if self.path.parent.name != layout.CALIBRATIONS:
            return None
        return next(self.path.parent.parent.glob(f"predictions/**/{predictions.name}"), None)

    def trainings(self) -> dict[str, TrainingRecord]:
        """Every training that has begun, by the id of its model."""
        records = map(TrainingRecord.load, sorted(self.path.glob(f"adapters/*/*/{layout.TRAINING}")))
        return {record.ref.id: record for record in records}

    def stored_rows(self) -> list[StoredRows]:
        """The rows of every model scored so far, in the order in which the models were first scored."""
        return sorted(map(self._read_rows, self._rows_files()), key=lambda stored: stored.first_scored)

    def record_rows(
        self, model: ModelRef, config: Mapping[str, JsonValue], rows: Sequence[Mapping[str, Any]]
    ) -> None:
        """Store a model's rows. Those that it has for other tasks, prompts and methods stay."""
        folder = "calibrated" if self.kind == "calibrate" else model.folder
        path = self.path / layout.ROWS / folder / "rows.json"
        # The fingerprint is checked again, as another command may have used the directory meanwhile.
        with self._updating():
            if path.is_file() and (diff := _changed_since_format_1(self._read_rows(path).rows, rows)):
                self._set_aside(diff)
                self._write_recipe()
            stored = self._read_rows(path) if path.is_file() else None
            fresh = set(map(_slot, rows))
            old = stored.rows if stored else []
            content = {
                "format_version": layout.FORMAT_VERSION,
                "first_scored": stored.first_scored if stored else datetime.now(UTC).isoformat(),
                "model": model.to_json(),
                "config": config,
                "rows": [*(row for row in old if _slot(row) not in fresh), *rows],
            }
            write_json(path, content)

    def drawn_figures(self) -> dict[str, str]:
        """The files in figures/ that we drew, each with a digest of what it shows."""
        index = self.path / layout.FIGURES / layout.FIGURE_INDEX
        if not index.is_file():
            return {}
        with stored_json(index) as content:
            return {Path(name).name: key for name, key in content.items()}

    def _lock(self, name: str, subject: str | None = None) -> AbstractContextManager[object]:
        def tell() -> None:
            if subject:
                say(f"Waiting for another job, which is working on {subject}.")

        return locked(self.path / ".locks" / name, tell) if distributed.is_main() else nullcontext()

    def _read_manifest(self, kind: Kind | None) -> Manifest:
        path = self.path / layout.MANIFEST
        if not path.is_file():
            if kind is None:
                raise LabError(f"{self.path} is no run directory: it has no run.json. Check the path.")
            found = [self.path] if self.path.is_file() else [f for n in _WRITTEN for f in self.path.glob(n)]
            if found and not path.is_file():  # Another job may have begun the run just now.
                raise LabError(
                    f"{self.path} is no run directory, and a run would overwrite {found[0]}. "
                    "Use another --out."
                )
            if not found:
                return Manifest(kind=kind)
        with stored_json(path, layout.FORMAT_VERSION) as content:
            manifest = Manifest.model_validate(format_1.manifest(content, map(read_json, self._rows_files())))
        if kind and manifest.kind != kind:
            raise LabError(f"{self.path} holds the results of {manifest.kind}. Use another --out.")
        return manifest

    def _rows_files(self) -> list[Path]:
        return sorted(self.path.glob(f"{layout.ROWS}/**/rows.json"))

    def _read_rows(self, path: Path) -> StoredRows:
        training = self.path / "adapters" / path.parent.relative_to(self.path / layout.ROWS) / layout.TRAINING
        with stored_json(path, layout.FORMAT_VERSION) as content:
            if "format_version" not in content:
                parts = TrainingRecord.load(training).parts if training.is_file() else None
                content = format_1.rows(content, self.manifest.model_dump(), parts)
            rows = [dict(row) for row in content["rows"]]
            if lacking := [key for row in rows for key in _IN_EVERY_ROW if key not in row]:
                raise KeyError(lacking[0])
            model = ModelRef.from_json(content["model"])
            return StoredRows(path, model, content["config"], rows, str(content["first_scored"]))

    @contextmanager
    def _updating(self) -> Iterator[Manifest]:
        """Hold the run's lock, with only such results in the directory as match this command's."""
        with self.locked():
            manifest = self._read_manifest(self.kind)
            if diff := Fingerprint(manifest.fingerprint).diff(self._fingerprint):
                self._set_aside(diff)
                self._write_recipe()
                manifest.fingerprint = {}
            manifest.format_version = layout.FORMAT_VERSION
            manifest.fingerprint |= self._fingerprint.parts
            manifest.revisions = self.manifest.revisions | manifest.revisions
            write_json(self.path / layout.MANIFEST, manifest.model_dump())
            before = manifest.model_copy(deep=True)
            yield manifest
            if manifest != before:
                write_json(self.path / layout.MANIFEST, manifest.model_dump())

    def _write_recipe(self) -> None:
        if self._recipe:
            write_text(self.path / layout.RECIPE, yaml.safe_dump(dict(self._recipe), sort_keys=False))

    def _set_aside(self, diff: Diff) -> None:
        """Move our results to earlier/. Adapters and predictions stay, as each has its own fingerprint."""
        stored = self.stored_rows()
        if not stored:
            return
        folder = next(f for n in count(1) if not (f := self.path / "earlier" / str(n)).exists())
        say(f"The results in {self.path} differ from the coming ones, and move to {folder}:{diff.lines()}")
        calibrators = [row["calibrator"] for each in stored for row in each.rows if "calibrator" in row]
        figures = [f"{layout.FIGURES}/{name}" for name in (*self.drawn_figures(), layout.FIGURE_INDEX)]
        rows = [each.path.relative_to(self.path) for each in stored]
        for name in (*_SHOWN, *_OF_A_KIND.get(self.kind, []), *calibrators, *figures, *rows):
            move(self.path / name, folder / name)


@cache
def library_versions() -> dict[str, str]:
    return {"python": python_version(), **{name: version(name) for name in _LIBRARIES}}


def _revision_key(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name


def _changed_since_format_1(old: Sequence[Mapping[str, Any]], new: Sequence[Mapping[str, Any]]) -> Diff:
    """Format 1 kept no digest of the demonstrations or the topic, but other prompts make another file."""

    def files(rows: Iterable[Mapping[str, Any]]) -> Fingerprint:
        finals = (row for row in rows if row["final"] and not row["n_trained"])
        return Fingerprint(
            {f"scores on {row['task']}, {PromptConfig.of(row)}": row["predictions"] for row in finals}
        )

    return files(row for row in old if "prompts" not in row["fingerprint"]).diff(files(new))


def _slot(row: Mapping[str, Any]) -> tuple[str, PromptConfig, str | None]:
    return row["task"], PromptConfig.of(row), row.get("method")


def new_folder(command: str) -> Path:
    """Where results go when no --out is given, so that nothing is reused and nothing is lost."""
    return distributed.on_main(
        lambda: DEFAULT_ROOT / f"{command}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
    )
