"""Finding the stored rows of a repeated `eval` without importing torch, which takes seconds.

Only a tokenizer can say whether stored scores fit a request. Once it has, an empty file records that. The
file is named after the row and everything that it came from, so any change means that there is no receipt.
"""

import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from alignment_lab import distributed
from alignment_lab.eval.model_source import ModelSource
from alignment_lab.eval.results import Result
from alignment_lab.eval.task_loader import TaskLoader
from alignment_lab.hashing import digest, digest_files
from alignment_lab.models.files import locate
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.runs import layout
from alignment_lab.runs.run import Run, StoredRows, library_versions
from alignment_lab.runs.training_record import model_ref

_PACKAGE = Path(__file__).parents[1]


class Receipts:
    """Those of one command. Make them before the model is read, in case its files change meanwhile."""

    def __init__(
        self, run: Run, sources: Sequence[ModelSource], loader: TaskLoader, eval_sets: Sequence[EvalSet]
    ) -> None:
        self._run, self._folder, origin = run, run.path / layout.RECEIPTS, _origin(sources[0], run)
        asked = [_asked(each, loader) for each in eval_sets]
        self._requests = [
            [digest(origin, source.scale, len(sources) > 1, each) for each in asked]
            for source in sources
            if origin
        ]

    def stored_rows(self) -> list[StoredRows]:
        """Return each source's rows in the command's order, or nothing unless all of them are stored."""
        stored = self._run.stored_rows() if self._requests and self._folder.is_dir() else []
        found = [
            replace(model, rows=rows)
            for requests in self._requests
            for model in stored
            if len(rows := self._answers(requests, model)) == len(requests)
        ]
        return found if len(found) == len(self._requests) else []

    def write(self, results: Sequence[Sequence[Result]]) -> None:
        """Record that these are the results of each source on each eval set."""
        for requests, answers in zip(self._requests, results, strict=False):
            self._folder.mkdir(exist_ok=True)
            for request, result in zip(requests, answers, strict=True):
                (self._folder / digest(request, result.to_json())).touch()

    def _answers(self, requests: Sequence[str], model: StoredRows) -> list[Mapping[str, Any]]:
        rows = [row for row in model.rows if (self._run.path / row["predictions"]).is_file()]
        return [row for each in requests for row in rows if (self._folder / digest(each, row)).is_file()]


def _asked(eval_set: EvalSet, loader: TaskLoader) -> str:
    task, questions = eval_set.task, dict(loader.fingerprint([eval_set]).parts)
    return digest(questions, task.partial, task.n_trained, asdict(eval_set.prompt), asdict(eval_set.checks))


def _origin(source: ModelSource, run: Run) -> str | None:
    """Digest the model's files, the code and the machine. None where these do not decide the scores."""
    config = source.config
    if source.endpoint or source.module is not None or config.trust_remote_code or distributed.count() > 1:
        return None
    place, commit = locate(config.name, config.revision)
    if commit and commit != run.first_commit(config, commit):
        return None
    folders = [each for each in (None if commit else Path(place), source.adapter) if each]
    return digest(
        [config.model_dump(mode="json"), commit, model_ref(config.name, source.adapter).to_json()],
        [_stamp(path) for folder in folders for path in sorted(folder.glob("*")) if path.is_file()],
        [digest_files(_PACKAGE.rglob("*.py")), library_versions()],
        [platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES")],  # These decide what `auto` means.
    )


def _stamp(path: Path) -> list[object]:
    """Any write changes a file's ctime, even if its mtime is put back."""
    status = path.stat()
    return [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
