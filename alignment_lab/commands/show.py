"""`alignment-lab show`: training examples as a tokenizer sees them, with the trained tokens marked."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment_lab.config.sweeps import Overrides, load_recipe
from alignment_lab.data_gen.masking import IGNORED, TokenRow, token_rows
from alignment_lab.data_gen.schemes import load_schemes
from alignment_lab.data_gen.sources import TrainingSource
from alignment_lab.errors import LabError
from alignment_lab.models.files import load_tokenizer


@dataclass(frozen=True)
class Token:
    text: str
    trained: bool


@dataclass(frozen=True)
class ShownExample:
    prompt: str
    """Decoded from its tokens, special ones included."""
    responses: dict[str, list[Token]]
    """By scheme, and for DPO by side: `sft-format`, `dpo-format chosen`, `dpo-format rejected`."""


def show_examples(
    recipe: str | Path, overrides: Overrides = (), *, tokenizer: str | None = None, count: int = 1
) -> list[ShownExample]:
    """The first training rows of each scheme, for `tokenizer` or else the recipe's. Loads no weights."""
    settings = load_recipe(recipe, overrides)
    schemes = load_schemes(settings.schemes)
    if not schemes:
        raise LabError(f"{recipe} trains no scheme, so it has no examples. Choose another recipe.")
    loaded = (
        load_tokenizer(tokenizer)
        if tokenizer
        else load_tokenizer(settings.model.name, settings.model.revision)
    )
    examples = [example for group in TrainingSource(settings).groups(settings.seeds[0]) for example in group]
    rows = {
        name: token_rows(name, each, examples[:count], loaded, settings.style)
        for name, each in schemes.items()
    }
    return [
        _shown(dict(zip(rows, of_example, strict=True)), loaded)
        for of_example in zip(*rows.values(), strict=True)
    ]


def _shown(rows: dict[str, TokenRow], tokenizer: Any) -> ShownExample:
    responses = {}
    for name, row in rows.items():
        prompt = row["prompt_ids"]
        if "labels" in row:
            labels = row["labels"][len(prompt) :]
            trained = [label != IGNORED for label in labels]
            responses[name] = _tokens(prompt, row["input_ids"][len(prompt) :], trained, tokenizer)
        else:
            for side in ("chosen", "rejected"):
                ids = row[f"{side}_ids"]
                responses[f"{name} {side}"] = _tokens(prompt, ids, [True] * len(ids), tokenizer)
    return ShownExample(_decoded(prompt, tokenizer), responses)


def _tokens(prompt: list[int], ids: list[int], trained: Sequence[bool], tokenizer: Any) -> list[Token]:
    """Each is decoded in its context, since SentencePiece drops the space of a token decoded alone."""
    texts = [_decoded(prompt + ids[:length], tokenizer) for length in range(len(ids) + 1)]
    return [Token(texts[index + 1][len(texts[index]) :], flag) for index, flag in enumerate(trained)]


def _decoded(ids: list[int], tokenizer: Any) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
