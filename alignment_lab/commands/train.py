"""`alignment-lab train`: adapters only."""

from pathlib import Path

from alignment_lab import distributed
from alignment_lab.commands.opening import open_study
from alignment_lab.config.sweeps import Overrides
from alignment_lab.contenders import Checkpoint
from alignment_lab.data_gen.schemes import load_schemes
from alignment_lab.errors import LabError
from alignment_lab.tracking import Tracker


def train(
    recipe: str | Path, overrides: Overrides = (), *, scheme: str | Path, out: str | Path | None = None
) -> list[Checkpoint]:
    """Train one scheme, shipped or the user's own, with each of the recipe's seeds and variants.
    A scheme that it starts from is trained first.

    Returns the checkpoints, each job's in order of step. A later `study` with the same `out` uses them.
    """
    study = open_study(recipe, overrides, out)
    if study.recipe.models:
        raise LabError(f"{recipe} compares models and trains none. Choose a recipe that sets model.name.")
    listed = [entry for entry in study.recipe.schemes if Path(entry).stem == str(scheme)]
    schemes = load_schemes(listed or [str(scheme)], study.recipe.schemes)
    tracker = Tracker(study.recipe.wandb, study.run)

    from alignment_lab.commands.jobs import jobs_by_model

    all_jobs = jobs_by_model(study, schemes)
    for jobs in all_jobs:
        distributed.on_main(jobs.check_run)
    study.begin("train", "--scheme", str(scheme))
    checkpoints = []
    for jobs in all_jobs:
        for job in jobs.planned:
            config = jobs.recipes[job.contender].model_dump(mode="json")
            with study.run.exclusively(job.contender), tracker.track(job.contender, config) as tracked:
                checkpoints += jobs.checkpoints(job, job.label, tracked.training_step)
        jobs.model.release()
    return checkpoints
