"""Training a study's jobs in its run directory: checking what is there, and doing the rest."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from alignment_lab import distributed
from alignment_lab.errors import LabError
from alignment_lab.hashing import digest
from alignment_lab.progress import progress
from alignment_lab.questions.overlap import all_hashes
from alignment_lab.runs import layout
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.run import Run
from alignment_lab.runs.training_record import TrainingRecord
from alignment_lab.storage import remove, remove_drafts
from alignment_lab.studies.models import StudyModel
from alignment_lab.studies.study import Study
from alignment_lab.training.plan import Job

if TYPE_CHECKING:
    from alignment_lab.training.trainers import JobTrainer

StepLog = dict[str, float]


def checkpoints(run: Run, model: StudyModel, job: Job) -> list[ModelRef]:
    """A job's checkpoints in order of step, or none if its training has not finished."""
    ref = model.ref_of(job)
    folder = run.adapters_folder(ref)
    if not (folder / layout.TRAINING).is_file():
        return []
    record = TrainingRecord.load(folder / layout.TRAINING)
    return [
        replace(ref, step=step, adapter=folder / layout.step_name(step), training=record.fingerprint)
        for step in record.steps
    ]


class StudyTrainer:
    """Trains the jobs of one model, each with a record that later commands are checked against."""

    def __init__(self, study: Study, model: StudyModel) -> None:
        self._study, self._run, self._model = study, study.run, model
        self._records: dict[str, TrainingRecord] = {}

    def check(self, read_weights: bool = True) -> None:
        """Refuse a run directory that holds adapters of other settings."""
        for stored in self._run.trainings().values():
            for job in self._model.jobs:
                if diff := stored.conflicts(self._planned(job, read_weights)):
                    raise LabError(
                        f"{self._run.path} holds {stored.ref.name}, trained with other settings:"
                        f"{diff.lines()}\n"
                        "Use another --out (with make: OUT=...), or restore those settings."
                    )

    def train(self, job: Job, label: str, on_step: Callable[[StepLog], None]) -> list[ModelRef]:
        """Train `job` unless that is done, and return its checkpoints. The caller holds the model's lock."""
        folder = self._run.adapters_folder(self._model.ref_of(job))
        if not distributed.on_main(lambda: self._prepare(job, folder)):
            self._train(job, folder, label, on_step)
        distributed.on_main(lambda: remove(folder / layout.PROGRESS_FILE))
        return distributed.on_main(lambda: checkpoints(self._run, self._model, job))

    def _prepare(self, job: Job, folder: Path) -> bool:
        """Return whether the job has finished. Another command may have worked on it since it was planned."""
        self.check()
        remove_drafts(folder)
        if not (folder / layout.TRAINING).is_file() and any(folder.glob("*")):
            raise LabError(
                f"{folder} has no {layout.TRAINING}, so it is not known what its files are. "
                "Restore that file, or move the folder away."
            )
        return bool(checkpoints(self._run, self._model, job))

    def _train(self, job: Job, folder: Path, label: str, on_step: Callable[[StepLog], None]) -> None:
        trainer, shown = self._trainer, 0
        start = distributed.on_main(
            lambda: checkpoints(self._run, self._model, job.parent)[-1].adapter if job.parent else None
        )
        with progress(f"{label}: training", job.train.max_steps, "steps") as advance:

            def after_step(entry: StepLog) -> None:
                nonlocal shown
                if not shown:  # Only now, so that a recipe that cannot train leaves the directory free.
                    distributed.on_main(lambda: self._claim(job, folder))
                on_step(entry)
                advance(entry["step"] - shown)
                shown = int(entry["step"])

            def add_record(checkpoint: Path, step: int) -> None:
                self._record(job, [step]).save(checkpoint / layout.ADAPTER_TRAINING)

            reached = trainer.train(
                job, label=label, folder=folder, start=start, on_step=after_step, on_checkpoint=add_record
            )
        distributed.on_main(
            lambda: self._record(job, reached.steps, reached.log).save(folder / layout.TRAINING)
        )

    @cached_property
    def _trainer(self) -> "JobTrainer":
        from alignment_lab.training.trainers import JobTrainer  # TRL takes seconds to import.

        model = self._model.opened.model
        return JobTrainer(model.module, model.tokenizer, model.budget, self._model.jobs)

    def _claim(self, job: Job, folder: Path) -> None:
        with self._run.locked():
            self.check()
            if not (folder / layout.TRAINING).is_file():
                job.write_data(self._run.data_file(self._model.ref_of(job)))
                self._record(job, []).save(folder / layout.TRAINING)

    def _record(self, job: Job, steps: list[int], log: list[StepLog] | None = None) -> TrainingRecord:
        """The record with the questions reached by the last of `steps` or, with none, by the step limit."""
        reached = all_hashes(job.questions_reached(steps[-1] if steps else job.train.max_steps))
        if job.parent:
            reached.update(self._run.trainings()[self._model.ref_of(job.parent).id].questions)
        found = {"tensors": self._model.opened.model.tensors, "questions": sorted(reached)}
        return self._planned(job).model_copy(update=found | {"steps": steps, "log": log or []})

    def _planned(self, job: Job, read_weights: bool = True) -> TrainingRecord:
        """The record as far as it is known before training: the job's name and its fingerprint."""
        ref, scorer = self._model.ref_of(job), self._model.opened.scorer
        if ref.id not in self._records:
            parts = {
                **({"model weights": scorer.weights} if read_weights else {}),
                "model precision": scorer.precision,
                "tokenizer": scorer.tokenizer_digest,
                **({"chat template": scorer.template_digest} if job.recipe.style == "chat" else {}),
                "prompt wording": digest(job.recipe.wording.model_dump()),
                "scheme": job.scheme.definition(),
                **({"starting scheme": job.parent.scheme.definition()} if job.parent else {}),
                **job.keys(),
                **self._study.source.digests(),
                **self._study.source.anchor_digests(job.anchor_tasks()),
                "seed": job.seed,
                "training tokens": job.tokens_digest(),
            }
            self._records[ref.id] = TrainingRecord(
                scheme=job.name,
                seed=job.seed,
                variant=job.variant,
                model=ref.model,
                tensors=None,
                parts=parts,
                questions=[],
            )
        return self._records[ref.id]
