"""`alignment-lab study`: data, training, evaluation and report."""

from pathlib import Path
from typing import TYPE_CHECKING

from alignment_lab import distributed
from alignment_lab.commands.opening import open_study
from alignment_lab.config.sweeps import Overrides
from alignment_lab.data_gen.schemes import load_schemes

if TYPE_CHECKING:
    from alignment_lab.report.results import Results


def study(
    recipe: str | Path, overrides: Overrides = (), *, out: str | Path | None = None, train: bool = True
) -> "Results":
    """Run a recipe, given by its shipped name or its path. What `out` already holds is not computed again.

    With `train=False`, score the base model and only the schemes that are already trained.
    """
    opened = open_study(recipe, overrides, out)
    settings = opened.recipe
    schemes = load_schemes(settings.schemes)
    assignments = opened.assignments(settings.eval.tasks)

    # Each import comes as late as it can, so that a mistake in the recipe or its data is reported at once.
    from alignment_lab.report.results import publish
    from alignment_lab.tracking import Tracker

    tracker = Tracker(settings.wandb, opened.run)

    from alignment_lab.commands.contests import score_models, score_schemes

    if settings.models:
        entries = score_models(opened, assignments, tracker)
    else:
        entries = score_schemes(opened, schemes, assignments, tracker, train)

    def finish() -> "Results":
        with opened.run.exclusively():
            results = publish(entries, opened.run)
            tracker.summarize(results)
        return results

    return distributed.on_main(finish)
