"""`alignment-lab study`: plan, train, score, report."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from alignment_lab import distributed
from alignment_lab.config.sweeps import Overrides
from alignment_lab.studies.study import Study, open_study
from alignment_lab.training.schemes import load_schemes

if TYPE_CHECKING:
    from alignment_lab.eval.results import Result
    from alignment_lab.questions.eval_sets import EvalSet
    from alignment_lab.report.results import Results
    from alignment_lab.studies.models import StudyModel
    from alignment_lab.tracking.tracker import Tracker


def study(
    recipe: str | Path, overrides: Overrides = (), *, out: str | Path | None = None, train: bool = True
) -> "Results":
    """Run a recipe, given by its shipped name or its path. What `out` already holds is not computed again.

    With `train=False`, score the base model and only the schemes that are already trained.
    """
    opened = open_study(recipe, overrides, out)
    schemes, run = load_schemes(opened.recipe.schemes), opened.run
    opened.eval_sets()

    # Imported only now, so that a mistake in the recipe or its data is reported at once.
    from alignment_lab.commands.train import check_run, train_jobs
    from alignment_lab.report.results import publish
    from alignment_lab.studies.models import hashes_trained_on, models_fingerprint, plan_models
    from alignment_lab.tracking.tracker import Tracker

    # Plan
    tracker = Tracker(opened.recipe.wandb, run)
    models = plan_models(opened, schemes)
    check_run(opened, models)
    eval_sets = opened.eval_sets(distributed.on_main(lambda: hashes_trained_on(opened, models)))
    models[0].encode(eval_sets)  # A prompt that cannot be read should stop the study before it trains.
    fingerprint = models_fingerprint(models) | opened.loader.fingerprint(eval_sets)
    opened.begin("study", *([] if train else ["--no-train"]), fingerprint=fingerprint)

    # Train. A training that stops early leaves more questions to be scored.
    if train:
        train_jobs(opened, models, tracker)
        eval_sets = opened.eval_sets(distributed.on_main(lambda: hashes_trained_on(opened, models)))
        run.expect(opened.loader.fingerprint(eval_sets))

    # Score
    results = [result for model in models for result in _score(opened, model, eval_sets, tracker)]

    # Report
    def report() -> "Results":
        with run.locked():
            published = publish(results, run)
            tracker.replay_summary()
        return published

    return distributed.on_main(report)


def _score(
    opened: Study, model: "StudyModel", eval_sets: Sequence["EvalSet"], tracker: "Tracker"
) -> list["Result"]:
    """Score one model and its trainings. Each is logged to wandb as soon as it is done."""
    from alignment_lab.studies.scoring import plan_scorings

    results, scorings = [], plan_scorings(opened.run, model, eval_sets)
    for number, scoring in enumerate(scorings, 1):
        count = f"[{number}/{len(scorings)}] " if model.jobs else ""
        with opened.run.locked(scoring.ref):
            results += scoring.run_in(opened.run, count + scoring.ref.label)
            tracker.replay(scoring.ref, scoring.recipe.model_dump(mode="json"))
    model.release()
    return results
