"""Run the experiment of docs/reproduction.md part by part, and print its tables. It resumes if stopped."""

import argparse
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import claims
from claims import EXAMPLES, INSTRUCT, LABELS, SCHEMES
from collect import collect
from short_mmlu import SCORED, write_task

import alignment_lab as lab
from alignment_lab.calibration.assessment import StoredCalibration
from alignment_lab.calibration.fitting import Fitter
from alignment_lab.calibration.methods import METHODS
from alignment_lab.config.recipe import PAPER_SCHEMES
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.run import Run
from alignment_lab.studies.study import open_study

# Relative to the repository, because the published results record the commands.
HERE, RUNS = Path("reproduction"), Path("runs/reproduction")
RESULTS, QUESTIONS = HERE / "results", RUNS / "questions"
FURTHER_SCHEMES = ["sft-format-anchored", "dpo-format-anchored"] + [
    f"{objective}-{part}" for objective in claims.FURTHER_OBJECTIVES for part in ("format", "choice", "mixed")
]
SETS_OF_EXAMPLES = 10


@dataclass(frozen=True)
class Part:
    name: str
    work: Callable[[], object]
    run: str
    """Its run directory, under both RUNS and RESULTS."""
    model: str = ""
    """Its model's folder, where several parts share the run directory."""

    @property
    def is_stored(self) -> bool:
        """Scores of fewer questions do not count."""
        files = (RESULTS / self.run / "predictions" / self.model).glob("**/mmlu-*.parquet")
        return any(len(lab.Predictions.load(each)) == SCORED for each in files)

    def store(self) -> None:
        if not self.model:
            shutil.rmtree(RESULTS / self.run, ignore_errors=True)
        collect(RUNS / self.run, RESULTS / self.run, self.model)


def parts() -> list[Part]:
    """List the parts in the order in which they are run, so that every claim has one seed early."""
    study = partial(lab.study, HERE / "schemes.yaml", out=RUNS / SCHEMES)

    def trainings(schemes: list[str], seed: int) -> list[Part]:
        return [
            Part(
                f"{name}:{seed}",
                partial(study, {"seeds": seed, "schemes": name}),
                SCHEMES,
                f"{name}/seed-{seed}",
            )
            for name in schemes
        ]

    return [
        Part("base", partial(study, {"schemes": []}), SCHEMES, "base"),
        *trainings(PAPER_SCHEMES, seed=0),
        Part("instruct", score_aligned_model, INSTRUCT),
        Part("examples", fit_on_examples, EXAMPLES),
        Part("labels", fit_on_labels, LABELS),
        *trainings(FURTHER_SCHEMES, seed=0),
        *trainings(PAPER_SCHEMES, seed=1),
        *trainings(PAPER_SCHEMES, seed=2),
    ]


def score_aligned_model() -> None:
    """The pre-trained model is the schemes' base, so its scores are copied from there."""
    study = open_study(HERE / "instruct.yaml", (), RUNS / INSTRUCT)
    study.begin("study")
    folder = ModelRef("", family="smollm2", stage="pre-trained").folder
    for scores in (RUNS / SCHEMES).glob("predictions/base/mmlu-*.parquet"):
        _copy(scores, study.run.path / "predictions" / folder / scores.name)
    lab.study(HERE / "instruct.yaml", out=study.run.path)


def fit_on_examples() -> None:
    """`calibrate` saves only the first set's calibrators, and the claim is about all the sets."""
    options = {"shots": 5, "style": "plain", "draws": SETS_OF_EXAMPLES}
    run = Run(lab.calibrate_recipe(HERE / "instruct.yaml", out=RUNS / INSTRUCT, **options).out)
    stored = StoredCalibration.load(run)
    fitter = Fitter(stored.cases[0], run.path)
    for method in stored.methods:
        for calibrator in fitter.calibrators(METHODS[method])[1:]:
            calibrator.save(run.path / claims.LATER_SET.format(method=method, draw=calibrator.fitted_on.draw))


def fit_on_labels() -> None:
    recipe = open_study(HERE / "instruct.yaml", (), RUNS / INSTRUCT).recipe
    lab.calibrate(
        recipe.models["smollm2"]["aligned"].name,
        recipe.eval.tasks,
        labelled=QUESTIONS / "labelled.jsonl",
        methods=["none", "temperature"],
        shots=5,
        precision=recipe.model.precision,
        out=RUNS / LABELS,
    )


def reuse_stored_scores() -> None:
    """Spare a new machine the scores that later parts need. A file's name says what it was computed from."""
    for part in parts():
        if part.name in ("base", "instruct") and part.is_stored:
            run = RESULTS / part.run
            for stored in [run / "run.json", *(run / "predictions" / part.model).glob("**/*.parquet")]:
                _copy(stored, RUNS / stored.relative_to(RESULTS))


def _copy(source: Path, target: Path) -> None:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)


def main(arguments: list[str] | None = None) -> None:
    names = [part.name for part in parts()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="MMLU's CSV files, in place of the hub")
    parser.add_argument("--only", nargs="+", choices=names, metavar="PART", help=f"of {', '.join(names)}")
    parser.add_argument(
        "--store", action="store_true", help=f"run the parts that {RESULTS} lacks, and add them"
    )
    given = parser.parse_args(arguments)
    waiting = [part.name for part in parts() if not part.is_stored] if given.store else []
    if (
        "instruct" in waiting
        and {"examples", "labels"} & set(given.only or ())
        and "instruct" not in given.only
    ):
        parser.error("Add instruct to --only. Storing it later would replace these calibrations.")
    write_task(given.data, QUESTIONS)
    if given.store:
        reuse_stored_scores()
    for part in parts():
        if part.name in (given.only or names) and not (given.store and part.is_stored):
            part.work()
            if given.store:
                part.store()
    if given.store:
        print("Parts left:", ", ".join(part.name for part in parts() if not part.is_stored) or "none")
    claims.main([str(RESULTS if given.store else RUNS)])


if __name__ == "__main__":
    main()
