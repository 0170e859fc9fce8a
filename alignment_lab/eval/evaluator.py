"""Scoring models into a run directory. Each score is computed once, and stored before it is used."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from math import ceil
from pathlib import Path

from alignment_lab import distributed
from alignment_lab.eval.measures import Measurements
from alignment_lab.eval.predictions import FORMAT_VERSION, Predictions, PredictionsFile
from alignment_lab.eval.results import Result
from alignment_lab.hashing import digest
from alignment_lab.models.scorer import Scorer
from alignment_lab.progress import Advance, progress
from alignment_lab.questions.encoded import EncodedEvalSet
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.run import Run
from alignment_lab.storage import remove, remove_drafts

# With the encoded prompts, these decide every score. A file of predictions is named after them.
_NAMED_AFTER = ("weights", "precision", "adapter", "prompts")


def model_fingerprint(scorer: Scorer, chat: bool) -> Fingerprint:
    """What scores depend on besides the questions. The template counts only if some prompt is a `chat`."""
    parts = {
        "weights": scorer.weights,
        "precision": scorer.precision,
        "adapter": scorer.adapter_digest,
        "max_length": scorer.max_length,
        "tokenizer": scorer.tokenizer_digest,
    }
    return Fingerprint(parts | {"chat template": scorer.template_digest} if chat else parts)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One model on one eval set, and the file of a run that holds its predictions."""

    run: Run
    model: ModelRef
    scorer: Scorer
    encoded: EncodedEvalSet

    @cached_property
    def fingerprint(self) -> Fingerprint:
        of_model = model_fingerprint(self.scorer, self.encoded.prompt.style == "chat")
        return of_model | Fingerprint(self.encoded.eval_set.digests | {"prompts": self.encoded.digest})

    @cached_property
    def path(self) -> Path:
        # Release 0.1.0 multiplied 8-bit weights in another way, so its scores in 8 bits are not reused.
        version = "weights only" if self.scorer.precision.startswith("int8") else FORMAT_VERSION
        key = digest(version, *(self.fingerprint[name] for name in _NAMED_AFTER))
        return self.run.predictions_file(self.model, f"{self.encoded.task.name}-{self.encoded.prompt}", key)

    @property
    def file(self) -> PredictionsFile:
        return PredictionsFile(self.run.path, self.path.relative_to(self.run.path).as_posix())

    def predictions(self, path: Path | None = None) -> Predictions:
        """Read the stored predictions, or a copy of them at `path`, under this command's names."""
        stored = Predictions.load(path or self.path)
        return replace(
            stored, model=self.model, fingerprint=self.fingerprint, n_trained=self.encoded.task.n_trained
        )

    def result(self, base: Measurements | None = None) -> Result:
        """Measure the predictions. A checkpoint before the last is given its `base`'s metrics."""
        return Result.of(self.predictions(), self.file, final=base is None, base=base)


@dataclass(frozen=True)
class _Part:
    """Some questions of an evaluation, saved by themselves so that a crash loses little."""

    evaluation: Evaluation
    encoded: EncodedEvalSet
    path: Path


def score(evaluations: Sequence[Evaluation], label: str) -> None:
    """Store the predictions that are not stored yet, and load weights only if there are any.

    All processes call this together.
    """
    stored = distributed.on_main(lambda: [_find_stored(each) for each in evaluations])
    missing = {each.path: each for each, found in zip(evaluations, stored, strict=True) if not found}
    parts = {evaluation: _split(evaluation) for evaluation in missing.values()}
    all_parts = [part for each in parts.values() for part in each]
    done = distributed.on_main(lambda: {part.path for part in all_parts if part.path.is_file()})
    if waiting := [part for part in all_parts if part.path not in done]:
        with progress(
            f"{label}: scoring", sum(len(part.encoded.items) for part in waiting), "questions"
        ) as advance:
            for scorer, same in groupby(waiting, lambda part: part.evaluation.scorer):
                with scorer.loaded():
                    _score_in_rounds(list(same), advance)
    for evaluation, its_parts in parts.items():
        distributed.on_main(partial(_join, evaluation, its_parts))


def _find_stored(evaluation: Evaluation) -> bool:
    """A calibration inside a study takes a copy of the study's scores."""
    if not evaluation.path.is_file() and (copy := evaluation.run.copy_in_study(evaluation.path)):
        evaluation.predictions(copy).save(evaluation.path)
    return evaluation.path.is_file()


def _split(evaluation: Evaluation) -> list[_Part]:
    """Cut the questions into parts of about equal size, as many as keep every process busy."""
    questions, processes = len(evaluation.encoded.items), distributed.count()
    rounds = ceil(questions / (processes * evaluation.scorer.questions_per_part))
    size = ceil(questions / (rounds * processes))
    folder = evaluation.path.with_suffix(".parts")
    return [
        _Part(evaluation, encoded, folder / f"{size}-{number}.parquet")
        for number, encoded in enumerate(evaluation.encoded.parts(size))
    ]


def _score_in_rounds(parts: Sequence[_Part], advance: Advance) -> None:
    """Each process scores one part in each round, so no question is padded in or repeated."""
    for start in range(0, len(parts), distributed.count()):
        in_round = parts[start : start + distributed.count()]
        own = None
        if distributed.rank() < len(in_round):
            questions = sum(len(part.encoded.items) for part in in_round)
            own = _score_part(in_round[distributed.rank()], questions, advance)
        for part, predictions in zip(in_round, distributed.gathered(own), strict=False):
            if predictions is not None and distributed.is_main():
                predictions.save(part.path)


def _score_part(part: _Part, questions_in_round: int, advance: Advance) -> Predictions:
    """The progress bar moves for the whole round, at the pace of this process's part."""
    evaluation, pace = part.evaluation, questions_in_round / len(part.encoded.items)
    scores = evaluation.scorer.score(part.encoded, lambda done: advance(done * pace))
    return Predictions.of(evaluation.model, part.encoded, scores, evaluation.fingerprint)


def _join(evaluation: Evaluation, parts: Sequence[_Part]) -> None:
    remove_drafts(evaluation.path.parent)
    first, *others = (evaluation.predictions(part.path) for part in parts)
    first.joined(others, [item.question.id for item in evaluation.encoded.items]).save(evaluation.path)
    remove(parts[0].path.parent)
