"""`alignment-lab show`: training examples as a tokenizer sees them, with the trained tokens marked."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment_lab.config.sweeps import Overrides, load_recipe
from alignment_lab.data_gen.masking import ExampleEncoder
from alignment_lab.data_gen.sources import TrainingSource
from alignment_lab.errors import LabError
from alignment_lab.models.tokenizers import load_tokenizer
from alignment_lab.questions.tokens import Ids
from alignment_lab.training.objectives.base import MarkedResponse, TokenRow
from alignment_lab.training.schemes import load_schemes


@dataclass(frozen=True)
class Token:
    text: str
    trained: bool


@dataclass(frozen=True)
class ShownExample:
    prompt: str
    """Decoded from its tokens, special ones included."""
    responses: dict[str, list[Token]]
    """By scheme and role, such as `sft-format`, `dpo-format chosen` or `grpo-format rewarded`."""


def show_examples(
    recipe: str | Path, overrides: Overrides = (), *, tokenizer: str | None = None, count: int = 1
) -> list[ShownExample]:
    """Return the first `count` training examples, with each scheme's responses as tokens.

    The tokenizer is that of the recipe's model, unless `tokenizer` names another. No weights are loaded.
    """
    if count < 1:
        raise LabError(f"count is {count}. Ask for at least one example.")
    config = load_recipe(recipe, overrides)
    schemes = load_schemes(config.schemes)
    if not schemes:
        raise LabError(f"{recipe} trains no scheme, so it has no examples. Choose another recipe.")
    examples = [example for group in TrainingSource(config).groups(config.seeds[0]) for example in group]
    name, revision = (tokenizer, None) if tokenizer else (config.model.name, config.model.revision)
    loaded = load_tokenizer(name, revision, config.model.trust_remote_code and not tokenizer)
    encoder = ExampleEncoder(examples[:count], loaded, config.style, config.wording)
    rows = {name: scheme.token_rows(name, encoder) for name, scheme in schemes.items()}
    return [
        _shown_example({name: rows[name][index] for name in schemes}, loaded)
        for index in range(len(encoder.examples))
    ]


def _shown_example(row_by_scheme: dict[str, TokenRow], tokenizer: Any) -> ShownExample:
    responses = {}
    for name, row in row_by_scheme.items():
        for response in row.responses():
            responses[f"{name} {response.role}".rstrip()] = _tokens(row.prompt, response, tokenizer)
    return ShownExample(_decode(row.prompt, tokenizer), responses)


def _tokens(prompt: Ids, response: MarkedResponse, tokenizer: Any) -> list[Token]:
    """Decode each token in its context, since SentencePiece drops the space of a token decoded alone."""
    texts = [_decode(prompt + response.ids[:length], tokenizer) for length in range(len(response.ids) + 1)]
    return [
        Token(texts[index + 1][len(texts[index]) :], trained)
        for index, trained in enumerate(response.trained)
    ]


def _decode(ids: Ids, tokenizer: Any) -> str:
    return tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)
