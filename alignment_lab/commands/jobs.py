"""The training of one model in one run directory: what is planned, what is there, and doing the rest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from alignment_lab import distributed
from alignment_lab.commands.opening import Study
from alignment_lab.config.recipe import Recipe
from alignment_lab.config.sweeps import MODEL_KEYS
from alignment_lab.contenders import Checkpoint, Contender, Training
from alignment_lab.hashing import digest
from alignment_lab.models.loading import Model
from alignment_lab.progress import progress
from alignment_lab.runs_layout import PROGRESS_FILE
from alignment_lab.storage import remove, remove_drafts
from alignment_lab.training.checkpoints import StepLog
from alignment_lab.training.plan import Job as TrainingJob
from alignment_lab.training.plan import plan_jobs
from alignment_lab.training.schemes import Scheme


@dataclass(frozen=True)
class Job:
    plan: TrainingJob

    @property
    def contender(self) -> Contender:
        return Contender(self.plan.name, self.plan.seed, self.plan.variant)

    @property
    def label(self) -> str:
        return self.contender.label

    def identity(self) -> dict[str, Any]:
        return {"scheme": self.plan.scheme.definition(), "training tokens": self.plan.tokens_digest()}


def jobs_by_model(study: Study, schemes: dict[str, Scheme]) -> list["Jobs"]:
    models = dict.fromkeys(variant.recipe.model for variant in study.variants)
    return [Jobs(Model(settings), study, schemes) for settings in models]


class Jobs:
    def __init__(self, model: Model, study: Study, schemes: dict[str, Scheme]) -> None:
        """For the variants of one model. Tokenises every row, but reads no weights and writes nothing."""
        variants = [variant for variant in study.variants if variant.recipe.model == model.settings]
        first = variants[0]
        self.model = model
        self.base = Contender(variant=first.of_model)
        self.recipes: dict[Contender, Recipe] = {self.base: first.recipe}
        self._run, self._source = study.run, study.source
        self._settings = {
            key: value for key, value in first.recipe.training_keys().items() if key not in first.values
        }
        self._settings["trained questions (of data.task, less data.test_questions)"] = digest(
            study.source.hashes()
        )
        plans = plan_jobs(variants, schemes, study.source, model.tokenizer, model.max_length)
        self.planned = [Job(plan) for plan in plans]
        self.recipes |= {job.contender: job.plan.recipe for job in self.planned}
        self._trainer: Any = None

    def check_run(self, weights: bool = True) -> None:
        """Refuse a run directory that holds adapters of other settings. `weights` reads a local model's."""
        stored = self._run.trainings()
        loaded = {"model weights": self.model.weights} if weights else {}
        loaded["model precision"] = str(self.model.precision)
        for contender, training in stored.items():
            self._run.require_same("adapters", training.settings, self._settings)
            if all(contender.variant.get(key) == self.base.variant.get(key) for key in MODEL_KEYS):
                self._run.require_same("adapters", training.identity, loaded)
        for job in self.planned:
            if job.contender in stored:
                self._run.require_same(job.contender.name, stored[job.contender].identity, job.identity())

    def finished(self) -> set[Contender]:
        return {contender for contender, training in self._run.trainings().items() if training.steps}

    def checkpoints(self, job: Job, label: str, on_step: Callable[[StepLog], None]) -> list[Checkpoint]:
        """Train `job` unless that is done, and tell `on_step` of every step. The last checkpoint is final.

        The caller holds the run's lock for this job.
        """
        training = distributed.on_main(lambda: self._stored(job))
        if not (training and training.steps):
            training = self._train(job, label, on_step, begun=bool(training))
        distributed.on_main(lambda: remove(self._run.adapters_folder(job.contender) / PROGRESS_FILE))
        for entry in training.log:
            on_step(entry)
        return [self._run.checkpoint(job.contender, step) for step in training.steps]

    def _stored(self, job: Job) -> Training | None:
        """Looked up anew, since another job may have worked on it meanwhile."""
        self.check_run()
        training, folder = self._run.trainings().get(job.contender), self._run.adapters_folder(job.contender)
        if training:
            remove_drafts(folder)
        else:
            remove(folder)
        return training

    def _train(self, job: Job, label: str, on_step: Callable[[StepLog], None], begun: bool) -> Training:
        from alignment_lab.training.trainers import JobTrainer  # TRL takes seconds to import

        model, folder = self.model, self._run.adapters_folder(job.contender)
        plans, shown = [each.plan for each in self.planned], 0
        self._trainer = self._trainer or JobTrainer(model.network, model.tokenizer, model.budget, plans)
        start = distributed.on_main(lambda: self._start(job))
        with progress(f"{label}: training", job.plan.train.max_steps, "steps") as advance:

            def after_step(entry: StepLog) -> None:
                nonlocal shown
                if not (begun or shown):  # only now, so that a recipe that cannot train claims no directory
                    distributed.on_main(lambda: self._claim(job))
                on_step(entry)
                advance(entry["step"] - shown)
                shown = int(entry["step"])

            reached = self._trainer.train(
                job.plan,
                label=label,
                folder=folder,
                start=start,
                on_step=after_step,
                on_checkpoint=lambda *_: None,
            )
            if job is self.planned[-1]:
                self._trainer = None

        def record() -> Training:
            training = replace(self._record(job), steps=reached.steps, log=reached.log)
            self._run.record_training(training)
            return training

        return distributed.on_main(record)

    def _start(self, job: Job) -> Path | None:
        if job.plan.parent is None:
            return None
        parent = Job(job.plan.parent).contender
        return self._run.checkpoint(parent, self._run.trainings()[parent].steps[-1]).adapter

    def _claim(self, job: Job) -> None:
        with self._run.exclusively():
            self.check_run()
            job.plan.write_data(self._run.data_file(job.contender))
            self._run.record_training(self._record(job))

    def _record(self, job: Job) -> Training:
        identity = {
            "model weights": self.model.weights,
            "model precision": str(self.model.precision),
            **job.identity(),
        }
        return Training(
            job.contender.scheme,
            job.plan.seed,
            job.contender.variant,
            self._settings,
            identity,
            self._source.hashes(),
        )
