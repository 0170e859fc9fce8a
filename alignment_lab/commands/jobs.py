"""The training of one run directory: what is planned, what is already there, and doing the rest."""

import shutil
from functools import partial
from itertools import chain
from pathlib import Path

from alignment_lab.data_gen.rows import write_rows
from alignment_lab.data_gen.schemes import Scheme
from alignment_lab.data_gen.word_picking import training_groups
from alignment_lab.models.loading import Model
from alignment_lab.progress import progress
from alignment_lab.recipe import Recipe
from alignment_lab.runs import Checkpoint, Run, Training
from alignment_lab.tracking import Log
from alignment_lab.training.plan import Job, plan_jobs
from alignment_lab.training.reference import Reference


class Jobs:
    def __init__(self, recipe: Recipe, schemes: dict[str, Scheme], model: Model, run: Run) -> None:
        """Tokenises every row and checks the run directory, but loads no weights and writes nothing."""
        self._recipe, self._model, self._run = recipe, model, run
        self._groups = {seed: training_groups(recipe.data, seed) for seed in recipe.seeds}
        self.planned: list[Job] = []
        self._references = {}
        for seed, groups in self._groups.items():
            jobs = plan_jobs(recipe, schemes, seed, groups, model.tokenizer, model.max_length)
            self._references[seed] = Reference([job.rows for job in jobs if job.scheme.objective == "dpo"])
            self.planned += jobs

        self._settings = {"model (a digest of its weights and precision)": model.fingerprint}
        self._settings |= recipe.training_keys()
        self._finished = {(training.scheme, training.seed): training for training in run.trainings()}
        for training in self._finished.values():
            run.require_same("adapters", training.settings, self._settings)
        for job in filter(self.is_finished, self.planned):
            run.require_same(job.name, self._finished[job.name, job.seed].identity, job.identity())

    def is_finished(self, job: Job) -> bool:
        return (job.name, job.seed) in self._finished

    def checkpoints(self, job: Job, label: str, log: Log) -> list[Checkpoint]:
        """Train `job` unless that is done. The last checkpoint is the final one."""
        training = self._finished.get((job.name, job.seed)) or self._train(job, label, log)
        for entry in training.log:
            log("train", int(entry["step"]), entry)
        return [Checkpoint(job.name, job.seed, step, self._folder(job, step)) for step in training.steps]

    def _folder(self, job: Job, step: int) -> Path:
        return self._run.adapter_folder(job.name, job.seed, step)

    def _train(self, job: Job, label: str, log: Log) -> Training:
        from alignment_lab.training.trainers import train_job  # TRL takes seconds to import

        examples = chain.from_iterable(self._groups[job.seed])
        write_rows(job.scheme, examples, self._recipe.style, self._run.data_file(job.name, job.seed))
        # Whatever lies there is from an attempt that did not finish.
        shutil.rmtree(self._run.job_folder(job.name, job.seed), ignore_errors=True)
        network = self._model.network
        folder = partial(self._folder, job)
        with progress(f"{label}: training", job.train.max_steps, "steps") as advance:

            def on_step(entry: dict[str, float]) -> None:
                log("train", int(entry["step"]), entry)
                advance(1)

            reference = self._references[job.seed]
            steps, entries = train_job(network, self._model.tokenizer, job, reference, folder, on_step)
        training = Training(job.name, job.seed, steps, self._settings, job.identity(), entries)
        self._run.record(training)
        return training
