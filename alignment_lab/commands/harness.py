"""One harness for a base model and all its checkpoints: each is scored once, and stored before use."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from alignment_lab import distributed
from alignment_lab.contenders import Checkpoint, training_of
from alignment_lab.eval.predictions import FORMAT_VERSION, Predictions
from alignment_lab.hashing import digest
from alignment_lab.models.adapters import adapter_digest
from alignment_lab.models.loading import Model
from alignment_lab.models.local import LocalScorer
from alignment_lab.progress import Advance, progress, say
from alignment_lab.questions.encoded import EncodedEvalSet, encode_eval_set
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.runs import Run
from alignment_lab.storage import remove, remove_drafts

Work = Mapping[Checkpoint, Sequence[EncodedEvalSet]]


@dataclass(frozen=True)
class _Part:
    checkpoint: Checkpoint
    exam: EncodedEvalSet
    path: Path


class Harness:
    def __init__(self, model: Model, run: Run) -> None:
        self._model, self._run = model, run

    def exams(self, assignments: Sequence[EvalSet]) -> list[EncodedEvalSet]:
        return [encode_eval_set(each, self._model.tokenizer, self._model.max_length) for each in assignments]

    def basis(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """What its scores depend on besides the questions. Says so if an adapter is on another base."""
        model, adapter = self._model, checkpoint.adapter
        training = training_of(adapter) if adapter else None
        if training and training.identity["model weights"] != model.weights:
            say(f"Note: {adapter} was trained on other weights than {model.name}, or on another copy.")
        basis: dict[str, Any] = {
            "weights": model.weights,
            "precision": str(model.precision),
            "max_length": model.max_length,
        }
        basis["adapter"] = adapter and adapter_digest(adapter)
        return {f"{key} of {checkpoint.of.label}": value for key, value in basis.items()}

    def score(self, label: str, work: Work) -> None:
        """Store what is not yet stored, loading the weights only then. All processes call this together."""
        files = distributed.on_main(lambda: [self._missing(*each) for each in self.files(work)])
        pairs = [(checkpoint, exam) for checkpoint, exams in work.items() for exam in exams]
        wholes = list(
            {path: _Part(*pair, path) for pair, path in zip(pairs, files, strict=True) if path}.values()
        )
        parts = [self._parts(whole) for whole in wholes]
        done = distributed.on_main(
            lambda: {part.path for each in parts for part in each if part.path.is_file()}
        )
        waiting = [part for each in parts for part in each if part.path not in done]
        if waiting:
            with progress(
                f"{label}: scoring", sum(len(part.exam.items) for part in waiting), "questions"
            ) as advance:
                for checkpoint, same in groupby(waiting, lambda part: part.checkpoint):
                    scorer = LocalScorer(self._model, checkpoint.adapter)
                    with scorer.loaded():
                        self._score_in_rounds(scorer, list(same), advance)
        for whole, its_parts in zip(wholes, parts, strict=True):
            distributed.on_main(partial(self._join, whole, its_parts))

    def stored(self, work: Work) -> list[Predictions]:
        """For each checkpoint and each of its exams, once `score` has run."""
        return [
            self._labelled(Predictions.load(path), checkpoint, path) for checkpoint, path in self.files(work)
        ]

    def files(self, work: Work) -> Iterator[tuple[Checkpoint, Path]]:
        """A file's name holds a digest of all that its scores depend on."""
        for checkpoint, exams in work.items():
            adapter = checkpoint.adapter and adapter_digest(checkpoint.adapter)
            for exam in exams:
                key = digest(
                    FORMAT_VERSION, self._model.weights, str(self._model.precision), adapter, exam.digest
                )
                yield checkpoint, self._run.predictions_file(checkpoint, f"{exam.task}-{exam.prompt}", key)

    def _missing(self, checkpoint: Checkpoint, path: Path) -> Path | None:
        """`path`, unless its scores are there or can be copied there."""
        if not path.is_file() and (copy := self._run.studys_copy(path)):
            found = Predictions.load(copy)
            about = {key: value for key, value in found.about.items() if key not in ("family", "stage")}
            self._labelled(replace(found, about=about), checkpoint, path).save(path)
        return None if path.is_file() else path

    def _parts(self, whole: _Part) -> list[_Part]:
        """Of about equal size, and as many as keeps every process busy."""
        count = len(whole.exam.items)
        rounds = -(-count // (distributed.count() * LocalScorer(self._model).questions_per_part))
        size = -(-count // (rounds * distributed.count()))
        folder = whole.path.with_suffix(".parts")
        parts = enumerate(whole.exam.parts(size))
        return [_Part(whole.checkpoint, exam, folder / f"{size}-{number}.parquet") for number, exam in parts]

    def _score_in_rounds(self, scorer: LocalScorer, parts: Sequence[_Part], advance: Advance) -> None:
        """Each process scores one part a round, and none is padded or repeated."""
        for start in range(0, len(parts), distributed.count()):
            in_round = parts[start : start + distributed.count()]
            mine = None
            if distributed.rank() < len(in_round):
                exam = in_round[distributed.rank()].exam
                pace = sum(len(part.exam.items) for part in in_round) / len(exam.items)
                mine = self._score(scorer, exam, advance, pace)
            for part, predictions in zip(in_round, distributed.gathered(mine), strict=False):
                if predictions and distributed.is_main():
                    predictions.save(part.path)

    def _score(self, scorer: LocalScorer, exam: EncodedEvalSet, advance: Advance, pace: float) -> Predictions:
        return Predictions.of(exam, scorer.score(exam, lambda done: advance(done * pace)))

    def _join(self, whole: _Part, parts: Sequence[_Part]) -> None:
        remove_drafts(whole.path.parent)
        joined = Predictions.joined([Predictions.load(part.path) for part in parts], whole.exam)
        self._labelled(joined, whole.checkpoint, whole.path).save(whole.path)
        remove(parts[0].path.parent)

    def _labelled(self, predictions: Predictions, checkpoint: Checkpoint, path: Path) -> Predictions:
        labels = {
            "model": self._model.name,
            **checkpoint.of.labels(),
            "step": checkpoint.step,
            "precision": str(self._model.precision),
            "weights": self._model.weights,
            "predictions": path.relative_to(self._run.path).as_posix(),
        }
        return replace(predictions, about={**labels, **predictions.about} | labels)
