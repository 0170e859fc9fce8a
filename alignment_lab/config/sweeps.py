"""Reading a recipe: defaults, then a YAML file, then `key=value` overrides, then one variant for each
combination of the keys that list several values."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from alignment_lab import bundled
from alignment_lab.config.recipe import Recipe, flattened
from alignment_lab.config.schema import parse_yaml, read_mapping, validate
from alignment_lab.data_gen.schemes import Scheme
from alignment_lab.errors import LabError

MAX_VARIANTS = 1000
MODEL_KEYS = ("model.name", "model.precision")
_SWEEPABLE = (*MODEL_KEYS, "lora.", "train.")
_LISTS_ANYWAY = ("lora.target_modules", "train.checkpoints")

Overrides = Sequence[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Variant:
    values: dict[str, Any]
    """Of the swept keys. Empty if nothing is swept."""
    recipe: Recipe

    @property
    def of_model(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key in MODEL_KEYS}

    def of(self, scheme: Scheme) -> dict[str, Any]:
        """The values that bear on a scheme, so that a sweep of DPO's beta trains SFT only once."""
        objective = scheme.objective
        other = "train.dpo." if objective == "sft" else "train.sft."
        own = getattr(self.recipe.train, objective).model_dump(exclude_none=True)
        shadowed = [f"train.{key}" for key in own] + (
            ["train.dpo.beta"] if getattr(scheme.loss, "beta", None) else []
        )
        return {
            key: value
            for key, value in self.values.items()
            if not key.startswith(other) and key not in shadowed
        }


def load_variants(recipe: str | Path, overrides: Overrides = ()) -> list[Variant]:
    """`recipe` is a shipped name or a path. Overrides are `key=value` strings, or a mapping."""
    content = read_mapping(bundled.find_yaml(recipe, bundled.RECIPES, "recipe"))
    for key, value in _pairs(overrides):
        _assign(content, key, value)
    swept = {
        key: values
        for key, values in flattened(content)
        if key.startswith(_SWEEPABLE)
        and key not in _LISTS_ANYWAY
        and isinstance(values, list)
        and values
        and not isinstance(values[0], Mapping)
    }
    if (size := prod(map(len, swept.values()))) > MAX_VARIANTS:
        raise LabError(
            f"{recipe}: the sweep has {size:,} variants, over the limit of {MAX_VARIANTS:,}. Split it."
        )
    variants = []
    for values in product(*swept.values()):
        chosen = copy.deepcopy(content)
        for key, value in zip(swept, values, strict=True):
            _assign(chosen, key, value)
        checked = validate(Recipe, chosen, str(recipe))
        typed = dict(flattened(checked.model_dump(mode="json")))
        variant = Variant({key: typed[key] for key in sorted(swept)}, checked)
        if variant in variants:
            raise LabError(f"{recipe}: the sweep lists {variant.values} twice. List each value once.")
        if variant.values and checked.models:
            raise LabError(f"{recipe}: a recipe that lists models cannot sweep. Give {min(swept)} one value.")
        variants.append(variant)
    return variants


def load_recipe(recipe: str | Path, overrides: Overrides = ()) -> Recipe:
    """The first variant. Data, schemes, seeds and evaluation are the same in all."""
    return load_variants(recipe, overrides)[0].recipe


def as_written(variants: Sequence[Variant]) -> dict[str, Any]:
    """The resolved recipe, with its lists, as YAML that gives these variants again."""
    content = variants[0].recipe.model_dump(mode="json")
    for key in variants[0].values:
        _assign(content, key, list(dict.fromkeys(variant.values[key] for variant in variants)))
    return content


def as_typed(overrides: Overrides) -> list[str]:
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    return [f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in overrides.items()]


def _pairs(overrides: Overrides) -> list[tuple[str, Any]]:
    pairs = []
    for override in as_typed(overrides):
        key, equals, text = override.partition("=")
        if not (key and equals):
            raise LabError(
                f"'{override}' is not an override. Write key=value with no spaces: train.max_steps=20"
            )
        pairs.append((key, parse_yaml(text, f"the override '{override}'")))
    return pairs


def _assign(content: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(value, Mapping) and value:
        for inner_key, inner_value in value.items():
            _assign(content, f"{key}.{inner_key}", inner_value)
        return
    *blocks, leaf = key.split(".")
    for block in blocks:
        if not isinstance(content.get(block), dict):
            content[block] = {}
        content = content[block]
    content[leaf] = value
