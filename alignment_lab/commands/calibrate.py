"""`alignment-lab calibrate`: score what the methods need, then fit and compare them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from alignment_lab import distributed
from alignment_lab.calibration.assessment import StoredCase
from alignment_lab.calibration.calibrator import Purpose
from alignment_lab.calibration.cases import CalibrateOptions, Case, plan_cases
from alignment_lab.commands.opening import open_study
from alignment_lab.commands.refit import CASES_FILE, refit
from alignment_lab.commands.train import train
from alignment_lab.config.schema import validate
from alignment_lab.config.sweeps import Overrides
from alignment_lab.contenders import Checkpoint, Contender
from alignment_lab.errors import LabError
from alignment_lab.eval.options import listed
from alignment_lab.eval.predictions import Predictions
from alignment_lab.eval.samples import samples_destination, write_samples
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.report.results import Results
from alignment_lab.runs import CALIBRATIONS, Run, new_folder
from alignment_lab.storage import write_json

if TYPE_CHECKING:
    from alignment_lab.models.loading import Model


def calibrate(
    model: str | Path,
    task: str | Path | Sequence[str | Path],
    *,
    base: str | Path | None = None,
    out: str | Path | None = None,
    samples: str | Path | None = None,
    **options: Any,
) -> Results:
    """Fit each method for the aligned `model`, measure it on each task, and save its calibrator in `out`.

    `model` may be an adapter on `base`. With `adapter=`, `base` defaults to `model`. `options` are those
    of `evaluate`, and `methods`, `examples`, `unlabelled` and the rest that docs/calibration.md lists.
    """
    if base and (Path(model).expanduser() / "adapter_config.json").is_file():
        model, options = base, {"adapter": model, "revision": options.get("base_revision"), **options}
    if options.get("adapter") and not base:
        base, options = model, {"base_revision": options.get("revision"), **options}
    wanted = validate(
        CalibrateOptions, {"name": model, "base": base, "task": listed(task), **options}, "calibrate"
    )
    cases = plan_cases(wanted)
    destination = samples_destination(samples) if samples else None
    distributed.join(wanted.device)
    run = Run(out or new_folder("calibrate"), "calibrate")
    stored = _score(wanted, cases, run)

    def finish() -> Results:
        content = {"options": wanted.model_dump(mode="json"), "methods": wanted.chosen_methods()}
        write_json(
            run.path / CASES_FILE, content | {"cases": [case.model_dump(mode="json") for case in stored]}
        )
        if destination:
            write_samples([Predictions.load(run.path / case.scored) for case in stored], destination)
        return refit(run.path)

    return distributed.on_main(finish)


def calibrate_recipe(
    recipe: str | Path,
    overrides: Overrides = (),
    *,
    scheme: str = "sft-choice",
    out: str | Path | None = None,
    **options: Any,
) -> Results:
    """Calibrate a study's aligned model against its base, on the recipe's tasks.

    That model is the final adapter of `scheme` with the first seed, trained now if need be, or the last
    stage of a recipe that lists one family of models. `out` is the study's directory.
    """
    study = open_study(recipe, overrides, out)
    settings = study.recipe
    shared = settings.model.model_dump(exclude={"name"}, exclude_defaults=True)
    shared |= {
        "data": settings.eval.data or None,
        "subjects": settings.eval.subjects,
        "limit": settings.eval.limit,
        "seed": settings.eval.seed,
    }
    shared |= {"format": settings.eval.formats, "style": settings.eval_styles, "word_picking": settings.data}
    families = [list(stages.values()) for stages in settings.models.values() if stages]
    if len(study.variants) > 1 or len(families) > 1 or (families and len(families[0]) < 2):
        raise LabError(
            f"{recipe} has no single pair of a base and an aligned model. Name one with --model and --base."
        )
    if families:
        first, *_, last = families[0]
        if first.adapter:
            raise LabError(f"{recipe}: the first stage has an adapter. Put the pre-trained model first.")
        model, folder = last.name, "last-stage"
        shared |= {
            "base": first.name,
            "base_revision": first.revision,
            "revision": last.revision,
            "adapter": last.adapter,
            "style": last.styles or settings.eval_styles,
        }
    else:
        early = {"name": settings.model.name, "task": settings.eval.tasks}
        validate(CalibrateOptions, shared | early | options, "calibrate")  # before any training is spent
        checkpoints = train(recipe, overrides, scheme=scheme, out=study.run.path)
        final = [each for each in checkpoints if each.of.seed == settings.seeds[0]][-1]
        model, folder = settings.model.name, final.of.scheme
        shared["adapter"] = final.adapter
    shared |= {"task": settings.eval.tasks, **options}
    return calibrate(model, out=study.run.path / CALIBRATIONS / folder, **shared)


def _score(wanted: CalibrateOptions, cases: Sequence[Case], run: Run) -> list[StoredCase]:
    """One model is in memory at a time, and an adapter's base is loaded once for both."""
    from alignment_lab.commands.harness import Harness
    from alignment_lab.models.loading import Model

    aligned, checkpoint = Model(wanted.loading()), Checkpoint.in_folder(wanted.adapter)
    source = wanted.loading(name=wanted.base or wanted.name, revision=wanted.base_revision)
    base = aligned if source == wanted.loading() or not wanted.base else Model(source)
    of_aligned = [each for case in cases for each in (case.scored, *case.labelled, *case.matched)]
    of_base = [each for case in cases for each in (case.base_scored, *case.base_matched) if each]
    sides = [
        # The base first: some adapters, such as PiSSA's, change the weights under them for good.
        ("base", base, Checkpoint(Contender("pre-trained")), of_base),
        ("aligned", aligned, checkpoint, of_aligned),
    ]
    works = [{point: Harness(model, run).exams(assignments)} for _, model, point, assignments in sides]
    basis = wanted.model_dump(
        mode="json", exclude={"name", "base", "adapter", "methods", "device", "token_budget"}
    )
    unnamed = replace(checkpoint, of=Contender("the aligned model"))
    basis |= distributed.on_main(
        lambda: Harness(aligned, run).basis(unnamed) | {"base weights": base.weights}
    )
    run.begin(wanted.command("calibrate"), basis=basis)

    files: dict[int, str] = {}
    for (label, model, point, assignments), work in zip(sides, works, strict=True):
        harness = Harness(model, run)
        with run.exclusively(point.of):
            harness.score(label, work)
        if base is not aligned:
            model.release()
        paths = [path.relative_to(run.path).as_posix() for _, path in harness.files(work)]
        files |= dict(zip(map(id, assignments), paths, strict=True))

    def named(assignments: Sequence[EvalSet]) -> list[str]:
        return [files[id(each)] for each in assignments]

    return [
        StoredCase(
            meant_for=_purpose(case, aligned, checkpoint),
            scored=files[id(case.scored)],
            base_scored=files[id(case.base_scored)] if case.base_scored else None,
            labelled=named(case.labelled),
            matched=named(case.matched),
            base_matched=named(case.base_matched),
            examples=[
                {subject: [q.id for q in drawn] for subject, drawn in draw.items()} for draw in case.examples
            ],
            unlabelled=wanted.unlabelled.name if wanted.unlabelled else None,
        )
        for case in cases
    ]


def _purpose(case: Case, model: "Model", checkpoint: Checkpoint) -> Purpose:
    from alignment_lab.models.adapters import adapter_fingerprint

    setting = case.scored.setting
    return Purpose(
        model=model.name,
        weights=model.weights,
        adapter=adapter_fingerprint(checkpoint.adapter) if checkpoint.adapter else None,
        precision=model.precision.name,
        task=case.scored.task.name,
        topic=case.topic,
        format=setting.format,
        style=setting.style,
        shots=setting.shots,
        demonstrations={subject: list(shown) for subject, shown in case.shown.items() if shown},
    )
