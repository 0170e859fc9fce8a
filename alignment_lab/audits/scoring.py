"""Scoring the start and the checkpoints into a run directory, and keeping what is already there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial

from pydantic import JsonValue

from alignment_lab import distributed
from alignment_lab.audits.fine_tune import FineTune
from alignment_lab.audits.folders import Checkpoint, is_whole
from alignment_lab.audits.models import AuditedModels
from alignment_lab.calibration.stored import read_results
from alignment_lab.config.recipe import EvalConfig
from alignment_lab.errors import LabError
from alignment_lab.eval.evaluator import Evaluation, model_fingerprint, score
from alignment_lab.eval.measures import Measurements, measure_scores
from alignment_lab.eval.pairing import scores_on, shared_ids
from alignment_lab.eval.results import Result, record
from alignment_lab.hashing import digest
from alignment_lab.models.local import LocalScorer
from alignment_lab.progress import say
from alignment_lab.questions.encoded import EncodedEvalSet
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.sampling import sample
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.run import Run


@dataclass(frozen=True, eq=False)
class Auditor:
    """Scores one fine-tune. All processes call its methods together."""

    run: Run
    fine_tune: FineTune
    models: AuditedModels
    eval_sets: Sequence[EvalSet]
    config: EvalConfig

    @cached_property
    def encoded(self) -> list[tuple[EncodedEvalSet, EncodedEvalSet]]:
        """Each eval set as the start reads it, and as the checkpoints do."""
        return [self.models.encode(each) for each in self.eval_sets]

    def fingerprint(self, chat: bool) -> Fingerprint:
        """What the results depend on besides the questions.

        Each checkpoint is a part of its own, so a new one adds to the results, and a changed one sets them
        aside. The losses up to a checkpoint tell whether one that is gone belonged to this training.
        """
        models, fine_tune, losses = self.models, self.fine_tune, self.fine_tune.logged("loss")
        final = model_fingerprint(models.scorer(fine_tune.final), chat).without("weights", "adapter")
        parts: dict[str, JsonValue] = {"fine-tune": models.ref(None).id}
        parts["has steps"] = fine_tune.final.step is not None
        for checkpoint in fine_tune.checkpoints:
            with self._unless_removed(checkpoint):
                scorer = models.scorer(checkpoint)
                parts[f"weights of {checkpoint.label}"] = scorer.adapter_digest or scorer.weights
        stored = {row["step"] for each in self.run.stored_rows() for row in each.rows}
        for step in stored | {each.step for each in fine_tune.checkpoints}:
            if step and step <= self._last_step:
                parts[f"losses up to step {step}"] = digest(
                    [each for each in losses.items() if each[0] <= step]
                )
        start = model_fingerprint(models.start, chat).of("the start")
        return start | final.of("the fine-tune") | Fingerprint(parts)

    def score_checkpoints(self) -> list[Result]:
        """Score what is new, and return the results of the start and of every checkpoint, gone or not."""
        models, final = self.models, self.fine_tune.final
        stored = distributed.on_main(self._stored)
        # The final checkpoint comes first, so that one that does not fit its base is refused at once.
        tuned = self.measure(models.ref(final.step), models.scorer(final), [each for _, each in self.encoded])
        starts = self.measure(models.start_ref, models.start, [each for each, _ in self.encoded])
        self.record(models.start_ref, starts)
        results = [
            *(self.as_earlier(each, starts) for each in stored if each.model.step != final.step),
            *tuned,
        ]
        self.record(models.ref(final.step), results)
        for checkpoint in self.fine_tune.checkpoints if self.config.checkpoint_limit else ():
            with self._unless_removed(checkpoint):
                if new := self._score_earlier(checkpoint, results):
                    results += [self.as_earlier(each, starts) for each in new]
                    self.record(models.ref(final.step), results)
        return [*starts, *results]

    def removed_steps(self) -> list[int]:
        """List the steps whose results are kept although their checkpoints are gone."""
        present = {each.step for each in self.fine_tune.checkpoints}
        return sorted({each.model.step or 0 for each in self._stored() if each.model.step not in present})

    def measure(self, ref: ModelRef, scorer: LocalScorer, encoded: Sequence[EncodedEvalSet]) -> list[Result]:
        """Score one model, unless its predictions are stored, and compute its metrics."""
        evaluations = [Evaluation(self.run, ref, scorer, each) for each in encoded]
        self.models.make_room_for(scorer)
        score(evaluations, f"{ref.label}, step {ref.step}" if ref.step else ref.label)
        return distributed.on_main(lambda: [each.result() for each in evaluations])

    def record(self, ref: ModelRef, results: Sequence[Result]) -> None:
        distributed.on_main(partial(record, self.run, ref, self.stored_config, results))

    @property
    def stored_config(self) -> dict[str, JsonValue]:
        return {
            "model": self.models.start.model.settings.model_dump(mode="json"),
            "eval": self.config.model_dump(mode="json"),
        }

    def final_evaluations(self) -> list[Evaluation]:
        final = self.fine_tune.final
        ref, scorer = self.models.ref(final.step), self.models.scorer(final)
        return [Evaluation(self.run, ref, scorer, each) for _, each in self.encoded]

    def subset(self, encoded: EncodedEvalSet, limit: int | None) -> EncodedEvalSet:
        """Take a stratified sample of the questions that fit. A smaller one lies within a larger one."""
        fitting = encoded.task.keeping(item.question for item in encoded.items)
        return encoded.only({question.id for question in sample(fitting, limit, self.config.seed).questions})

    @staticmethod
    def as_earlier(result: Result, starts: Sequence[Result]) -> Result:
        """Mark a result as not the final one, and give it the start's metrics on its own questions."""
        if not result.final:
            return result
        start = next(each for each in starts if (each.task, each.prompt) == (result.task, result.prompt))
        return replace(result, final=False, base=_on_same_questions(start, result))

    @property
    def _last_step(self) -> int:
        return self.fine_tune.checkpoints[-1].step or 0

    def _stored(self) -> list[Result]:
        """Read the checkpoints' results that this command can use. `run.begin` set any others aside."""
        ours = [each for each in self.run.stored_rows() if each.model.id == self.models.ref(None).id]
        wanted = {(each.task.name, each.prompt) for each in self.eval_sets}
        return [
            result
            for result in read_results(self.run, ours)
            if (result.task, result.prompt) in wanted and (result.model.step or 0) <= self._last_step
            if (self.run.path / result.file.name).is_file()
        ]

    def _score_earlier(self, checkpoint: Checkpoint, known: Sequence[Result]) -> list[Result]:
        """Score a checkpoint on the subset, unless it got all the questions when it was the last."""
        done = {(each.task, each.prompt) for each in known if each.model.step == checkpoint.step}
        missing = [each for _, each in self.encoded if (each.task.name, each.prompt) not in done]
        if not missing:
            return []
        ref, scorer = self.models.ref(checkpoint.step), self.models.scorer(checkpoint)
        missing = [replace(each, is_subset=True) for each in missing]  # Only the final one gets the checks.
        whole = distributed.on_main(
            lambda: [Evaluation(self.run, ref, scorer, each).path.is_file() for each in missing]
        )
        encoded = [
            each if is_stored else self.subset(each, self.config.checkpoint_limit)
            for each, is_stored in zip(missing, whole, strict=True)
        ]
        return self.measure(ref, scorer, encoded)

    @contextmanager
    def _unless_removed(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Go on without an earlier checkpoint if a running Trainer deletes it, as save_total_limit does."""
        try:
            yield
        except (LabError, OSError):
            if checkpoint == self.fine_tune.final or is_whole(checkpoint.folder):
                raise
            say(f"{checkpoint.folder} was removed before it could be scored.")


def _on_same_questions(start: Result, result: Result) -> Measurements:
    return measure_scores(scores_on(start, shared_ids([start, result])), intervals=False)
