"""Tokenising examples with their responses, and deciding which tokens carry loss."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from alignment_lab.config.prompt import Style
from alignment_lab.config.wording import ENGLISH, Wording
from alignment_lab.data_gen.examples import Example
from alignment_lab.data_gen.responses import Response, Span
from alignment_lab.errors import LabError
from alignment_lab.questions.prompts import conversation, render
from alignment_lab.questions.tokens import Exchange, Ids, encode_exchanges

IGNORED = -100
"""The label of a token that carries no loss."""
_CHUNK = 1024  # texts in one call of the tokenizer, whose output is many times larger than the ids

T = TypeVar("T")


class ExampleEncoder:
    """Tokenises examples for any number of schemes. Each response is tokenised once, and no EOS is added."""

    def __init__(
        self, examples: Sequence[Example], tokenizer: Any, style: Style, wording: Wording = ENGLISH
    ) -> None:
        self.examples = examples
        self._tokenizer, self._style = tokenizer, style
        self._prompts = [
            render(conversation(example.question, wording=wording), style, tokenizer) for example in examples
        ]
        self._exchanges: dict[Response, list[Exchange]] = {}
        self._copies: dict[Any, Any] = {}

    def exchanges(self, response: Response) -> list[Exchange]:
        """Return the tokens of each example's prompt, and of this response to it."""
        if response not in self._exchanges:
            texts = [response.text(example) for example in self.examples]
            pairs = list(zip(self._prompts, texts, strict=True))
            self._exchanges[response] = [
                replace(each, prompt=self._one_copy(each.prompt), spans=self._one_copy(each.spans))
                for start in range(0, len(pairs), _CHUNK)
                for each in encode_exchanges(self._tokenizer, pairs[start : start + _CHUNK], self._style)
            ]
        return self._exchanges[response]

    def pairs(self, scheme_name: str, one: Response, other: Response) -> list[tuple[Exchange, Exchange]]:
        """Return each example's tokens with two responses, which must leave its prompt's tokens the same."""
        pairs = list(zip(self.exchanges(one), self.exchanges(other), strict=True))
        if any(first.prompt != second.prompt for first, second in pairs):
            raise LabError(
                f"{scheme_name}: this tokenizer merges the end of the prompt with one of the two responses, "
                "so they would be compared after different prompts. Use the other style, or another response "
                "format."
            )
        return pairs

    def loss_masks(
        self, scheme_name: str, response: Response, spans: Sequence[Span]
    ) -> list[tuple[bool, ...]]:
        """For each example, say which tokens of the response lie in `spans`.

        A token that lies partly outside them is refused, as training it would teach the other part too.
        """
        wanted = {index for span in spans for index in range(span.start, span.end)}
        masks = []
        for example, exchange in zip(self.examples, self.exchanges(response), strict=True):
            text, mask = response.text(example), []
            for start, end in exchange.spans:
                # The space before the response counts as part of its first character.
                characters = range(max(start, 0), max(end, 1))
                trained = not wanted.isdisjoint(characters)
                if trained and any(index not in wanted and text[index] != " " for index in characters):
                    plain = "Set style=plain, where the space before the response keeps them apart, or leave"
                    raise LabError(
                        f"{scheme_name} trains only the {' and '.join(span.name for span in spans)} of "
                        f"'{text}', but this tokenizer makes one token of "
                        f"'{text[characters.start : characters.stop]}'. "
                        f"{plain if self._style == 'chat' else 'Leave'} {scheme_name} out of schemes."
                    )
                mask.append(trained)
            masks.append(tuple(mask))
        return masks

    def before_letter(self, scheme_name: str, response: Response) -> list[Ids]:
        """For each example, return all tokens before the response's letter. The anchor applies there."""
        spans = {span.name: span for span in response.spans()}
        letter, identifier = spans["letter"], spans.get("identifier")
        contexts = []
        for exchange in self.exchanges(response):
            position = exchange.covering(letter.end - 1, letter.end)[-1]
            if identifier and position in exchange.covering(identifier.start, identifier.end):
                raise LabError(
                    f"{scheme_name} anchors the letter, but this tokenizer makes one token of identifier and "
                    "letter, so the anchor would hold the format still too. Set style=plain, or remove the "
                    "anchor."
                )
            contexts.append(exchange.prompt + exchange.response[:position])
        return contexts

    def _one_copy(self, value: T) -> T:
        """Return an equal value that is already in memory, if any. All responses share their prompt."""
        return self._copies.setdefault(value, value)
