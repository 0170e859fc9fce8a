"""`alignment-lab calibrate RECIPE`: calibrate a study's aligned model against its base."""

from typing import Any

from alignment_lab.calibration.config import CalibrationConfig
from alignment_lab.commands.calibrate import calibrate
from alignment_lab.commands.train import train
from alignment_lab.config.keywords import PathLike, eval_config
from alignment_lab.config.sweeps import Overrides
from alignment_lab.errors import LabError
from alignment_lab.report.results import Results
from alignment_lab.runs import layout
from alignment_lab.runs.run import Run
from alignment_lab.studies.study import open_study


def calibrate_recipe(
    recipe: PathLike,
    overrides: Overrides = (),
    *,
    scheme: str | None = None,
    out: PathLike | None = None,
    **options: Any,
) -> Results:
    """Call `calibrate` with a recipe's models, tasks and prompts. `options` override its other keywords.

    The aligned model is the final adapter of `scheme` (by default sft-choice) with the first seed, which is
    trained now if need be. In a recipe that lists one family of models, it is the last stage.
    `out` is the study's directory.
    """
    if options.get("endpoint"):
        raise LabError("A recipe names local models. With --endpoint, give --model and --task in its place.")
    study = open_study(recipe, overrides, out)
    config, wanted = study.recipe, study.recipe.eval
    keywords = {
        **config.model.model_dump(exclude={"name"}, exclude_defaults=True),
        **wanted.model_dump(
            include={"data", "subjects", "limit", "seed", "columns", "answer_base", "encoding"},
            exclude_defaults=True,
        ),
        "task": wanted.tasks,
        "format": wanted.formats,
        "style": config.eval_styles,
        "word_picking": config.data,
        "prompt": config.prompt,
    }
    families = [list(stages.values()) for stages in config.models.values() if stages]
    if len(study.variants) > 1 or len(families) > 1 or (families and len(families[0]) < 2):
        raise LabError(
            f"{recipe} has no single pair of a base and an aligned model. Name one with --model and --base."
        )
    if families:
        first, *_, last = families[0]
        if first.adapter:
            raise LabError(f"{recipe}: the first stage has an adapter. Put the pre-trained model first.")
        if scheme:
            raise LabError(f"{recipe} trains no scheme, so its last stage is calibrated. Leave out --scheme.")
        model, folder = last.name, "last-stage"
        keywords |= {"base": first.name, "base_revision": study.run.revision_of(first.name, first.revision)}
        keywords |= {"revision": study.run.revision_of(last.name, last.revision), "adapter": last.adapter}
        keywords["style"] = last.styles or config.eval_styles
    else:
        CalibrationConfig.of(options)  # Checked before any time is spent on training.
        eval_config((keywords | options)["task"], keywords | options | {"base_shots": None}, "calibrate")
        checkpoints = train(recipe, overrides, scheme=scheme or "sft-choice", out=study.run.path)
        final = [each for each in checkpoints if each.seed == config.seeds[0]][-1]
        model, folder = config.model.name, final.scheme
        keywords |= {
            "adapter": final.adapter,
            "revision": Run(study.run.path).revision_of(model, config.model.revision),
        }
    return calibrate(model, out=study.run.path / layout.CALIBRATIONS / folder, **keywords | options)
