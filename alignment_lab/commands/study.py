"""`alignment-lab study`: data, training, evaluation and report."""

from pathlib import Path

from alignment_lab.commands.opening import open_study
from alignment_lab.data_gen.schemes import load_schemes
from alignment_lab.eval.assignments import load_assignments
from alignment_lab.progress import say
from alignment_lab.recipe import Overrides
from alignment_lab.report.results import Results, publish
from alignment_lab.tracking import Tracker


def study(
    recipe: str | Path, overrides: Overrides = (), *, out: str | Path | None = None, train: bool = True
) -> Results:
    """Run a recipe, given by its shipped name or its path. What `out` already holds is not computed again.

    With `train=False`, score the base model and only the schemes that are already trained.
    """
    settings, run = open_study(recipe, overrides, out)
    schemes = load_schemes(settings.schemes)
    assignments = load_assignments(settings.eval, settings.base_settings(), settings.data)
    tracker = Tracker(settings, run)

    # Only now, so that a mistake in the recipe or its data is reported before torch has loaded.
    from alignment_lab.commands.comparisons import compare_models, compare_schemes

    if settings.models:
        rows = compare_models(settings, assignments, run, tracker)
    else:
        rows = compare_schemes(settings, schemes, assignments, run, tracker, train)
    if command := tracker.sync_command():
        say(f"wandb ran offline. To upload: {command}")
    return publish(rows, run.path)
