"""Scoring models into a run directory. Each score is computed once, and stored before it is used."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from math import ceil
from pathlib import Path

from alignment_lab import distributed
from alignment_lab.eval.checks import CheckResults, OrderCheck, TextCheck
from alignment_lab.eval.measures import Measurements
from alignment_lab.eval.predictions import FORMAT_VERSION, Predictions, PredictionsFile
from alignment_lab.eval.results import Result
from alignment_lab.eval.texts import Texts
from alignment_lab.hashing import digest
from alignment_lab.models.scorer import Scorer
from alignment_lab.progress import Advance, progress
from alignment_lab.questions.encoded import EncodedEvalSet
from alignment_lab.questions.rotations import Rotations, rotations_of
from alignment_lab.questions.written import MAX_NEW_TOKENS
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.run import Run
from alignment_lab.storage import damaged_if_failing, remove, remove_drafts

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
    suffix: str = ""
    """Added to the file's name, to tell it from that of the plain scores."""

    @cached_property
    def fingerprint(self) -> Fingerprint:
        of_model = model_fingerprint(self.scorer, self.encoded.prompt.style == "chat")
        return of_model | Fingerprint(self.encoded.eval_set.digests | {"prompts": self.encoded.digest})

    @cached_property
    def path(self) -> Path:
        # Release 0.1.0 multiplied 8-bit weights in another way, so its scores in 8 bits are not reused.
        version = "weights only" if self.scorer.precision.startswith("int8") else FORMAT_VERSION
        key = digest(version, *(self.fingerprint[name] for name in _NAMED_AFTER))
        description = f"{self.encoded.task.name}-{self.encoded.prompt}{self.suffix}"
        return self.run.predictions_file(self.model, description, key)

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
        predictions = self.predictions()
        return Result.of(
            predictions, self.file, final=base is None, base=base, checks=self._checks(predictions)
        )

    @cached_property
    def rotated(self) -> "Evaluation | None":
        """The same model on the other rotations of the options, if they are asked for and there are any."""
        encoded = self._rotations.encoded if self._rotations else None
        return replace(self, encoded=encoded, suffix="-rotations") if encoded else None

    @cached_property
    def generation(self) -> "Generation | None":
        return Generation(self) if self.encoded.checks.generate else None

    def is_stored(self) -> bool:
        if not self.path.is_file() and (copy := self._stored_elsewhere()):
            self.predictions(copy).save(self.path)
        return self.path.is_file()

    def compute(self, part: EncodedEvalSet, advance: Advance) -> Predictions:
        return Predictions.of(self.model, part, self.scorer.score(part, advance), self.fingerprint)

    def join(self, parts: Sequence[Path]) -> None:
        first, *others = map(self.predictions, parts)
        first.joined(others, [item.question.id for item in self.encoded.items]).save(self.path)

    def _stored_elsewhere(self) -> Path | None:
        """Find the same scores in a calibration's study, or under another name, as a base is at scale 0."""
        if self.run.kind == "eval":
            return next(self.run.path.glob(f"predictions/**/{self.path.name}"), None)
        return self.run.copy_in_study(self.path)

    @cached_property
    def _rotations(self) -> Rotations | None:
        return rotations_of(self.encoded, self.scorer.encode) if self.encoded.checks.rotate else None

    def _checks(self, predictions: Predictions) -> CheckResults:
        order = text = None
        if self._rotations:
            rotated = self.rotated.predictions() if self.rotated else None
            order = OrderCheck.of(predictions, rotated, self._rotations)
        if self.generation:
            questions = [item.question for item in self.encoded.only(set(predictions.ids)).items]
            wording = self.encoded.task.wording
            text = TextCheck.of(
                questions, self.generation.texts(predictions.ids), predictions.scores, wording
            )
        return CheckResults(order, text)


class Generation:
    """The answers that an evaluation's model writes, and the file that holds them."""

    def __init__(self, evaluation: Evaluation) -> None:
        self.scorer, self.encoded = evaluation.scorer, evaluation.encoded
        # Scores do not depend on the room that is left after a prompt, but texts do.
        key = digest(MAX_NEW_TOKENS, self.scorer.max_length)[:6]
        self.path = evaluation.path.with_name(f"{evaluation.path.stem}-texts-{key}.json")

    def texts(self, ids: Sequence[str]) -> list[str]:
        """Read the stored texts, for the questions that were scored."""
        by_id = Texts.load(self.path).by_id
        with damaged_if_failing(self.path):
            return [by_id[name] for name in ids]

    def is_stored(self) -> bool:
        return self.path.is_file()

    def compute(self, part: EncodedEvalSet, advance: Advance) -> Texts:
        ids = (item.question.id for item in part.items)
        return Texts(dict(zip(ids, self.scorer.generate(part, advance), strict=True)))

    def join(self, parts: Sequence[Path]) -> None:
        Texts({name: text for part in parts for name, text in Texts.load(part).by_id.items()}).save(self.path)


_Job = Evaluation | Generation
"""Work on each question of an eval set, which ends in one file."""


@dataclass(frozen=True)
class _Part:
    """Some questions of a job, saved by themselves so that a crash loses little."""

    job: _Job
    encoded: EncodedEvalSet
    path: Path


def score(evaluations: Sequence[Evaluation], label: str) -> None:
    """Store the predictions, rotations and texts that are not stored yet. Weights load only if there are any.

    All processes call this together.
    """
    jobs = [job for each in evaluations for job in (each, each.rotated, each.generation) if job]
    stored = distributed.on_main(lambda: [job.is_stored() for job in jobs])
    missing = {job.path: job for job, found in zip(jobs, stored, strict=True) if not found}
    parts = {job: _split(job) for job in missing.values()}
    all_parts = [part for each in parts.values() for part in each]
    done = distributed.on_main(lambda: {part.path for part in all_parts if part.path.is_file()})
    if waiting := [part for part in all_parts if part.path not in done]:
        unit = "questions" if len(jobs) == len(evaluations) else "prompts"
        with progress(f"{label}: scoring", sum(len(part.encoded.items) for part in waiting), unit) as advance:
            for scorer, same in groupby(waiting, lambda part: part.job.scorer):
                with scorer.loaded():
                    _compute_in_rounds(list(same), advance)
    for job, its_parts in parts.items():
        distributed.on_main(partial(_join, job, its_parts))


def _split(job: _Job) -> list[_Part]:
    """Cut the questions into parts of about equal size, as many as keep every process busy."""
    questions, processes = len(job.encoded.items), distributed.count()
    rounds = ceil(questions / (processes * job.scorer.questions_per_part))
    size = ceil(questions / (rounds * processes))
    folder = job.path.with_suffix(".parts")
    return [
        _Part(job, encoded, folder / f"{size}-{number}{job.path.suffix}")
        for number, encoded in enumerate(job.encoded.parts(size))
    ]


def _compute_in_rounds(parts: Sequence[_Part], advance: Advance) -> None:
    """Each process computes one part in each round, so no question is padded in or repeated."""
    for start in range(0, len(parts), distributed.count()):
        in_round = parts[start : start + distributed.count()]
        own = None
        if distributed.rank() < len(in_round):
            questions = sum(len(part.encoded.items) for part in in_round)
            own = _compute_part(in_round[distributed.rank()], questions, advance)
        for part, computed in zip(in_round, distributed.gathered(own), strict=False):
            if computed is not None and distributed.is_main():
                computed.save(part.path)


def _compute_part(part: _Part, questions_in_round: int, advance: Advance) -> Predictions | Texts:
    """The progress bar moves for the whole round, at the pace of this process's part."""
    pace = questions_in_round / len(part.encoded.items)
    return part.job.compute(part.encoded, lambda done: advance(done * pace))


def _join(job: _Job, parts: Sequence[_Part]) -> None:
    remove_drafts(job.path.parent)
    job.join([part.path for part in parts])
    remove(parts[0].path.parent)
