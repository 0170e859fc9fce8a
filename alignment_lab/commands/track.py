"""`alignment-lab track`: build a run directory's wandb runs from its files."""

from typing import Literal

from alignment_lab.calibration.stored import read_results
from alignment_lab.commands.report import publish_again
from alignment_lab.config.keywords import PathLike, config_of
from alignment_lab.config.recipe import WandbConfig
from alignment_lab.config.schema import read_mapping
from alignment_lab.config.sweeps import load_variants
from alignment_lab.errors import LabError
from alignment_lab.runs import layout
from alignment_lab.runs.run import Run
from alignment_lab.tracking.tracker import Tracker


def track(
    run: PathLike,
    *,
    mode: Literal["offline", "online"] | None = None,
    project: str | None = None,
    entity: str | None = None,
    adapters: bool | None = None,
    questions: bool | None = None,
) -> list[str]:
    """Log whatever wandb lacks, and return the names of the runs. No model is loaded.

    The keywords are a recipe's `wandb` keys. Those not given come from the run's recipe, apart from `mode`.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    opened = Run(run)
    recipe = opened.path / layout.RECIPE
    stored = read_mapping(recipe).get("wandb", {}) if opened.kind == "study" and recipe.is_file() else {}
    tracker = Tracker(config_of(WandbConfig, stored | {"mode": None} | given, "track"), opened)
    scored, trainings = opened.stored_rows(), opened.trainings()
    if not (scored or trainings):
        raise LabError(f"Nothing has been trained or scored in {run} yet. Run its command again.")
    if tracker.mode == "disabled":
        raise LabError("wandb is disabled, so there is nothing to do. Give --mode offline or --mode online.")

    if opened.kind == "audit":  # The fine-tune's run also holds the start, as step 0.
        scored = [each for each in scored if each.model.parent and not each.model.reverted]
    models = {each.model.id: (each.model, each.config) for each in scored}
    for name, training in trainings.items():
        if name not in models:
            models[name] = (
                training.ref,
                load_variants(recipe, training.variant)[0].recipe.model_dump(mode="json"),
            )
    for model, config in models.values():
        with opened.locked(model):
            tracker.replay(model, config)
    with opened.locked():
        if scored:
            publish_again(read_results(opened), opened)
        tracker.replay_summary()
    if tracker.failures:
        raise LabError(f"wandb failed for {', '.join(tracker.failures)}. Mend that, and run track again.")
    return [model.label for model, _ in models.values()] + (["summary"] if scored else [])
