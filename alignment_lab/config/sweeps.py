"""Reading a recipe: defaults, then a YAML file, then `key=value` overrides, then one variant for each
combination of the keys that list several values."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from alignment_lab import bundled
from alignment_lab.config.recipe import MAPPING_KEYS, Recipe, flattened
from alignment_lab.config.schema import parse_yaml, read_mapping, validate
from alignment_lab.errors import LabError

MAX_VARIANTS = 1000
MODEL_KEYS = ("model.name", "model.precision")
_SWEEPABLE = (*MODEL_KEYS, "lora.", "train.")
_LISTS_ANYWAY = (
    "lora.target_modules",
    "lora.layers_to_transform",
    "lora.options.exclude_modules",
    "train.checkpoints",
)

Overrides = Sequence[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Variant:
    """One combination of a sweep's values, and the recipe that it gives."""

    values: dict[str, Any]
    """The value of each swept key. Empty if nothing is swept."""
    recipe: Recipe

    @property
    def of_model(self) -> dict[str, Any]:
        """The swept values that choose the model."""
        return {key: value for key, value in self.values.items() if key in MODEL_KEYS}


def load_variants(recipe: str | Path, overrides: Overrides = ()) -> list[Variant]:
    """Read and check a recipe, and return one variant for each combination of its swept values.

    `recipe` is a shipped name or a path. Overrides are `key=value` strings, or a mapping.
    """
    content = read_mapping(bundled.find_yaml(recipe, bundled.RECIPES, "recipe"))
    for key, value in _parse_overrides(overrides).items():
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
    """Return the recipe of the first variant. Data, schemes, seeds and evaluation are the same in all."""
    return load_variants(recipe, overrides)[0].recipe


def as_written(variants: Sequence[Variant]) -> dict[str, Any]:
    """Return the full recipe with its swept lists. Saved as YAML, it gives these variants again."""
    content = variants[0].recipe.model_dump(mode="json")
    for key in variants[0].values:
        _assign(content, key, list(dict.fromkeys(variant.values[key] for variant in variants)))
    return content


def as_typed(overrides: Overrides) -> list[str]:
    """Return overrides as the `key=value` strings of the command line."""
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    return [f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in overrides.items()]


def _parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Return each dotted key with its value. A key set twice is refused, as one value would be lost."""
    values: dict[str, Any] = {}
    set_by: dict[str, str] = {}
    for override in as_typed(overrides):
        name, equals, text = override.partition("=")
        if not (name and equals):
            raise LabError(
                f"'{override}' is not an override. Write key=value with no spaces: train.max_steps=20"
            )
        for key, value in _dotted(name, parse_yaml(text, f"the override '{override}'")):
            for earlier in values:
                outer, inner = sorted((earlier, key), key=len)
                if f"{inner}.".startswith(f"{outer}."):
                    raise LabError(
                        f"{outer} is given twice, in '{set_by[earlier]}' and in '{override}'. Give it once. "
                        "For several values, write a list: lora.r=[4,8]"
                    )
            values[key], set_by[key] = value, override
    return values


def _dotted(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Spell a block out as dotted keys, so that it changes only the keys it names. `{}` empties a block."""
    if isinstance(value, Mapping) and value and key not in MAPPING_KEYS:
        for inner_key, inner_value in value.items():
            yield from _dotted(f"{key}.{inner_key}", inner_value)
    else:
        yield key, value


def _assign(content: dict[str, Any], key: str, value: Any) -> None:
    *blocks, leaf = key.split(".")
    for block in blocks:
        if key.startswith("eval.data.") and block == "data" and isinstance(content.get(block), str):
            raise LabError(
                f"{key} would discard eval.data={content[block]}, the folder of all the tasks. "
                "In the recipe, give each task its own: eval: {data: {TASK: DIR}}."
            )
        if not isinstance(content.get(block), dict):
            content[block] = {}
        content = content[block]
    content[leaf] = value
