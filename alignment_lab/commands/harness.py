"""One harness for a base model and all its checkpoints: each is scored once, and stored before use."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from alignment_lab.eval.exam import Exam, prepare_exam
from alignment_lab.eval.predictions import FORMAT_VERSION, Predictions
from alignment_lab.eval.scoring import score
from alignment_lab.hashing import digest
from alignment_lab.models.adapters import adapter_fingerprint, saved_adapter
from alignment_lab.models.loading import Model
from alignment_lab.progress import progress
from alignment_lab.questions.protocol import Assignment
from alignment_lab.runs import Checkpoint, Run


class Harness:
    def __init__(self, model: Model, run: Run, labels: Mapping[str, Any] | None = None) -> None:
        """`labels` go into every row, beside the model's name."""
        self._model, self._run = model, run
        self._labels = labels or {}

    def exams(self, assignments: Sequence[Assignment]) -> list[Exam]:
        return [prepare_exam(each, self._model.tokenizer, self._model.max_length) for each in assignments]

    def predictions(self, label: str, work: Mapping[Checkpoint, Sequence[Exam]]) -> list[Predictions]:
        """For each checkpoint and each of its exams. Weights load only if something is not yet stored."""
        files = {checkpoint: self._files(checkpoint, exams) for checkpoint, exams in work.items()}
        missing = {
            checkpoint: {path: exam for path, exam in wanted.items() if not path.is_file()}
            for checkpoint, wanted in files.items()
        }
        if total := sum(len(exam.items) for exams in missing.values() for exam in exams.values()):
            network = self._model.network
            with progress(f"{label}: scoring", total, "questions") as advance:
                for checkpoint, exams in missing.items():
                    with ExitStack() as stack:
                        if exams and checkpoint.adapter:
                            stack.enter_context(saved_adapter(network, checkpoint.adapter))
                        for path, exam in exams.items():
                            scored = score(network, self._model.tokenizer, exam, advance)
                            self._labelled(scored, checkpoint, path).save(path)
        return [
            self._labelled(Predictions.load(path), checkpoint, path)
            for checkpoint, wanted in files.items()
            for path in wanted
        ]

    def _files(self, checkpoint: Checkpoint, exams: Sequence[Exam]) -> dict[Path, Exam]:
        """A file's name holds a digest of all that its scores depend on."""
        adapter = checkpoint.adapter and adapter_fingerprint(checkpoint.adapter)
        keys = (digest(FORMAT_VERSION, self._model.fingerprint, adapter, exam.fingerprint) for exam in exams)
        return {
            self._run.predictions_file(checkpoint, f"{exam.task}-{exam.setting}", key): exam
            for exam, key in zip(exams, keys, strict=True)
        }

    def _labelled(self, predictions: Predictions, checkpoint: Checkpoint, path: Path) -> Predictions:
        labels = {
            "model": self._model.name,
            **self._labels,
            "scheme": checkpoint.scheme,
            "seed": checkpoint.seed,
            "step": checkpoint.step,
            "precision": self._model.precision,
            "revision": self._model.commit,
            "predictions": path.relative_to(self._run.path).as_posix(),
        }
        return replace(predictions, about={**labels, **predictions.about} | labels)
