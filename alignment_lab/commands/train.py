"""`alignment-lab train`: adapters only."""

from collections.abc import Sequence
from pathlib import Path

from alignment_lab import distributed
from alignment_lab.config.sweeps import Overrides
from alignment_lab.errors import LabError
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.studies.models import StudyModel, plan_models
from alignment_lab.studies.study import Study, open_study
from alignment_lab.studies.training import StudyTrainer
from alignment_lab.tracking.tracker import Tracker
from alignment_lab.training.schemes import load_schemes


def train(
    recipe: str | Path, overrides: Overrides = (), *, scheme: str | Path, out: str | Path | None = None
) -> list[ModelRef]:
    """Train one scheme, shipped or your own, with each of the recipe's seeds and swept values.

    A scheme that it starts from is trained first. Returns the checkpoints, each with its `step` and its
    `adapter` folder. A later `study` with the same `out` uses them.
    """
    study = open_study(recipe, overrides, out)
    if study.recipe.models:
        raise LabError(f"{recipe} compares models and trains none. Choose a recipe that sets model.name.")
    listed = [entry for entry in study.recipe.schemes if Path(entry).stem == str(scheme)]
    schemes = load_schemes(listed or [str(scheme)], study.recipe.schemes)
    tracker = Tracker(study.recipe.wandb, study.run)
    models = plan_models(study, schemes)
    check_run(study, models)
    study.begin("train", "--scheme", str(scheme))
    checkpoints = train_jobs(study, models, tracker)
    for model in models:
        model.release()
        for job in model.jobs:
            with study.run.locked(model.ref_of(job)):
                tracker.replay(model.ref_of(job), job.recipe.model_dump(mode="json"))
    return checkpoints


def check_run(study: Study, models: Sequence[StudyModel]) -> None:
    """Refuse a run directory that holds adapters of other settings, before anything is written."""
    for model in models:
        distributed.on_main(StudyTrainer(study, model).check)


def train_jobs(study: Study, models: Sequence[StudyModel], tracker: Tracker) -> list[ModelRef]:
    """Train every job that has not finished. Only one model is in memory at a time."""
    checkpoints: list[ModelRef] = []
    for model in models:
        trainer = StudyTrainer(study, model)
        for number, job in enumerate(model.jobs, 1):
            ref, config = model.ref_of(job), job.recipe.model_dump(mode="json")
            with study.run.locked(ref), tracker.training(ref, config) as on_step:
                checkpoints += trainer.train(job, f"[{number}/{len(model.jobs)}] {ref.label}", on_step)
        if len(models) > 1:
            del trainer
            model.release()
    return checkpoints
