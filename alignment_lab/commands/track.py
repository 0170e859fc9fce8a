"""`alignment-lab track`: build a run directory's wandb runs from its files."""

from pathlib import Path
from typing import Any

from alignment_lab.config.recipe import WandbConfig
from alignment_lab.config.schema import read_mapping, validate
from alignment_lab.config.sweeps import load_variants
from alignment_lab.errors import LabError
from alignment_lab.report.results import publish
from alignment_lab.runs import Run
from alignment_lab.tracking import Tracker


def track(run: str | Path, **options: Any) -> list[str]:
    """Log whatever wandb lacks, and return the names of the runs. No model is loaded.

    `options` are a recipe's wandb keys. Those not given come from the run's recipe, apart from `mode`.
    """
    opened = Run(run)
    recipe_file = opened.path / "recipe.yaml"
    stored = read_mapping(recipe_file) if recipe_file.is_file() else {}
    settings = validate(WandbConfig, stored.get("wandb", {}) | {"mode": None} | options, "track")
    entries, trainings = opened.entries(), opened.trainings()
    if not (entries or trainings):
        raise LabError(f"Nothing has been trained or scored in {run} yet. Run its command again.")
    tracker = Tracker(settings, opened)
    if tracker.mode == "disabled":
        raise LabError("wandb is disabled, so there is nothing to do. Give --mode offline or --mode online.")
    scored = {entry.contender: entry for entry in entries}
    contenders = list(dict.fromkeys([*scored, *trainings]))
    for contender in contenders:
        entry, training = scored.get(contender), trainings.get(contender)
        config = entry.recipe if entry else _recipe_of(contender.variant, recipe_file)
        with opened.exclusively(contender), tracker.track(contender, config) as tracked:
            for step in training.log if training else ():
                tracked.training_step(step)
            tracked.rows(entry.rows if entry else [])
    with opened.exclusively():
        tracker.summarize(publish(entries, opened) if entries else None)
    if tracker.failures:
        raise LabError(f"wandb failed for {', '.join(tracker.failures)}. Mend that, and run track again.")
    return [contender.label for contender in contenders] + (["summary"] if entries else [])


def _recipe_of(values: dict[str, Any], recipe_file: Path) -> dict[str, Any]:
    return load_variants(recipe_file, values)[0].recipe.model_dump(mode="json")
