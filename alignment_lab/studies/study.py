"""A recipe with its run directory and its data. Opening one imports no torch, so mistakes show at once."""

import shlex
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from alignment_lab import bundled, distributed
from alignment_lab.config.recipe import FORMAT_1_KEYS, Recipe
from alignment_lab.config.sweeps import Overrides, Variant, as_typed, as_written, load_variants
from alignment_lab.data_gen.sources import TrainingSource
from alignment_lab.errors import LabError
from alignment_lab.eval.task_loader import TaskLoader
from alignment_lab.hashing import digest
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.runs.run import DEFAULT_ROOT, Run


@dataclass(frozen=True)
class Study:
    variants: list[Variant]
    run: Run
    arguments: list[str]
    """The recipe and its overrides, as they would be typed."""
    _eval_sets: dict[frozenset[str], list[EvalSet]] = field(default_factory=dict, repr=False)

    @property
    def recipe(self) -> Recipe:
        """The first variant, which is right for every key that cannot be swept."""
        return self.variants[0].recipe

    @cached_property
    def source(self) -> TrainingSource:
        return TrainingSource(self.recipe)

    @cached_property
    def loader(self) -> TaskLoader:
        return TaskLoader(self.recipe.eval, self.recipe.data, self.recipe.wording)

    def eval_sets(self, trained: Collection[str] = ()) -> list[EvalSet]:
        """Every task with every prompt, without the questions whose hashes are in `trained`."""
        key = frozenset(trained)
        if key not in self._eval_sets:
            self._eval_sets[key] = self.loader.eval_sets(self.loader.tasks(key), self.recipe.base_prompts())
        return self._eval_sets[key]

    def begin(self, command: str, *options: str, fingerprint: Fingerprint | None = None) -> None:
        """Record the command and the resolved recipe in the run directory."""
        typed = shlex.join(["alignment-lab", command, *self.arguments, *options])
        self.run.begin(typed, fingerprint, as_written(self.variants))


def open_study(recipe: str | Path, overrides: Overrides, out: str | Path | None) -> Study:
    variants = load_variants(recipe, overrides)
    distributed.join(variants[0].recipe.model.device)
    run = Run(out or _default_folder(recipe, variants), "study")
    return Study(variants, run, [str(recipe), *as_typed(overrides)])


def _default_folder(recipe: str | Path, variants: list[Variant]) -> Path:
    """runs/<recipe>, with a suffix if overrides change what is trained, so that variants lie side by side."""
    name = bundled.find_yaml(recipe, bundled.RECIPES, "recipe").stem
    try:
        as_filed = _training_keys(load_variants(recipe))
    except LabError:  # A recipe may need its overrides to be complete.
        as_filed = {key: [value] for key, value in Recipe.model_construct().training_keys().items()}
    keys = _training_keys(variants)
    if keys == as_filed:
        return DEFAULT_ROOT / name
    # A key of a later release counts only if it is overridden, so that adding one renames no directory.
    named = [
        (key, value)
        for key, value in keys.items()
        if key in FORMAT_1_KEYS or key.startswith(("model.", "prompt")) or value != as_filed.get(key)
    ]
    return DEFAULT_ROOT / f"{name}-{digest(named)[:6]}"


def _training_keys(variants: list[Variant]) -> dict[str, object]:
    """A swept key counts without its values, so that adding a value extends the same study."""
    recipe = variants[0].recipe
    model = {f"model.{key}": getattr(recipe.model, key) for key in ("name", "revision", "precision")}
    model |= {"prompt": str(recipe.prompt)} if recipe.prompt else {}
    return {
        key: key in variants[0].values or [value] for key, value in (model | recipe.training_keys()).items()
    }
