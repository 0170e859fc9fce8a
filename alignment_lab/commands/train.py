"""`alignment-lab train`: adapters only."""

from pathlib import Path

from alignment_lab.commands.opening import open_study
from alignment_lab.data_gen.schemes import load_schemes
from alignment_lab.errors import LabError
from alignment_lab.recipe import Overrides
from alignment_lab.runs import Checkpoint
from alignment_lab.tracking import Tracker


def train(
    recipe: str | Path, overrides: Overrides = (), *, scheme: str | Path, out: str | Path | None = None
) -> list[Checkpoint]:
    """Train one scheme, shipped or the user's own, with each of the recipe's seeds.

    Returns the checkpoints by seed and step. A later `study` with the same `out` uses them.
    """
    settings, run = open_study(recipe, overrides, out)
    if settings.models:
        raise LabError(f"{recipe} compares models and trains none. Choose a recipe that sets model.name.")
    listed = [entry for entry in settings.schemes if Path(entry).stem == str(scheme)]
    schemes = load_schemes(listed or [str(scheme)])
    tracker = Tracker(settings, run)

    from alignment_lab.commands.jobs import Jobs
    from alignment_lab.models.loading import Model

    jobs = Jobs(settings, schemes, Model(settings.model), run)
    run.begin(settings)
    checkpoints = []
    for job in jobs.planned:
        with tracker.track(job.label, {"scheme": job.name, "seed": job.seed}) as log:
            checkpoints += jobs.checkpoints(job, job.label, log)
    return checkpoints
