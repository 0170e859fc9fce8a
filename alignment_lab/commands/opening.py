"""What the commands that take a recipe do first: read it, and choose the run directory. Imports no torch."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from alignment_lab import bundled, distributed
from alignment_lab.config.recipe import Recipe
from alignment_lab.config.sweeps import Overrides, Variant, as_typed, as_written, load_variants
from alignment_lab.contenders import trained_marks
from alignment_lab.data_gen.sources import TrainingSource
from alignment_lab.errors import LabError
from alignment_lab.eval.assignments import assign_all, load_tasks
from alignment_lab.hashing import digest
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.runs import DEFAULT_ROOT, Run


@dataclass(frozen=True)
class Study:
    variants: list[Variant]
    run: Run
    arguments: list[str]

    @cached_property
    def source(self) -> TrainingSource:
        return TrainingSource(self.recipe)

    def assignments(self, tasks: Sequence[str]) -> list[EvalSet]:
        """What the base model is scored on. No question that any contender is trained on is among it."""
        recipe = self.recipe
        stages = [stage for family in recipe.models.values() for stage in family.values()]
        trained = [
            *self.source.hashes(),
            *(each for stage in stages for each in trained_marks(stage.adapter)),
        ]
        loaded = load_tasks(recipe.eval.model_copy(update={"tasks": tasks}), recipe.data, trained=trained)
        return assign_all(loaded, recipe.base_settings(), recipe.eval, recipe.data)

    @property
    def recipe(self) -> Recipe:
        """Good for every key that cannot be swept."""
        return self.variants[0].recipe

    def begin(self, command: str, *options: str, basis: Mapping[str, Any] | None = None) -> None:
        self.run.begin(
            shlex.join(["alignment-lab", command, *self.arguments, *options]),
            as_written(self.variants),
            basis,
        )


def open_study(recipe: str | Path, overrides: Overrides, out: str | Path | None) -> Study:
    variants = load_variants(recipe, overrides)
    distributed.join(variants[0].recipe.model.device)
    run = Run(out or _default_folder(recipe, variants), "study")
    return Study(variants, run, [str(recipe), *as_typed(overrides)])


def _default_folder(recipe: str | Path, variants: list[Variant]) -> Path:
    """runs/<recipe>, with a suffix if overrides change what is trained, so that variants lie side by side."""
    name = bundled.find_yaml(recipe, bundled.RECIPES, "recipe").stem
    try:
        unchanged = _trained(load_variants(recipe)) == _trained(variants)
    except LabError:  # a recipe may need overrides to be complete
        unchanged = False
    return DEFAULT_ROOT / (name if unchanged else f"{name}-{digest(_trained(variants))[:6]}")


def _trained(variants: list[Variant]) -> list[object]:
    """A swept key counts without its values, so that adding one extends the same study."""
    recipe = variants[0].recipe
    model = {f"model.{key}": getattr(recipe.model, key) for key in ("name", "revision", "precision")}
    return [
        (key, key in variants[0].values or [value]) for key, value in (model | recipe.training_keys()).items()
    ]
