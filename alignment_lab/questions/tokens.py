"""Where a response's characters fall among the tokens of the whole rendered string."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from alignment_lab.config.prompt import Format, Style
from alignment_lab.config.wording import ENGLISH, Wording
from alignment_lab.errors import LabError
from alignment_lab.questions.prompts import IDENTIFIER, conversation, render, response
from alignment_lab.questions.question import LETTERS, Question
from alignment_lab.questions.special_tokens import ChatPrompt, has_escapes, special_tokens

Ids = tuple[int, ...]


def encode(tokenizer: Any, pairs: Sequence[tuple[str, str]], style: Style, offsets: bool = False) -> Any:
    """Encode each rendered prompt and its response as one string, with the BOS once.

    The only special tokens are those that the tokenizer adds or the chat template writes. Any other
    spelling of one is encoded as text.
    """
    if not tokenizer.is_fast:
        raise LabError(
            f"The tokenizer of {tokenizer.name_or_path} gives no character offsets, so answers cannot be "
            "located. Use a copy of the model that has a tokenizer.json."
        )
    has_bos = style == "chat" and tokenizer.bos_token and pairs[0][0].startswith(tokenizer.bos_token)
    encoded = tokenizer(
        [before + text for before, text in pairs],
        add_special_tokens=not has_bos,
        split_special_tokens=style == "plain",
        return_offsets_mapping=offsets,
        return_attention_mask=False,
        verbose=False,
    )
    for index, (before, text) in enumerate(pairs if style == "chat" else ()):
        special = special_tokens(tokenizer)
        escaped = (before.escaped if isinstance(before, ChatPrompt) else before) + special.escape(text)
        if has_escapes(escaped):
            encoded["input_ids"][index], spans = special.encode(escaped, add_special_tokens=not has_bos)
            if offsets:
                encoded["offset_mapping"][index] = spans
    return encoded


@dataclass(frozen=True)
class Exchange:
    """A prompt and its response, encoded as one string."""

    prompt: Ids
    response: Ids
    spans: tuple[tuple[int, int], ...]
    """The characters of each response token, from the response's start. A space before it is at -1."""
    appended: Ids
    """Special tokens that the tokenizer puts at the end. Nothing trains on them or reads them."""

    def covering(self, start: int, stop: int) -> list[int]:
        """List the response tokens that hold any of these characters."""
        return [index for index, (low, high) in enumerate(self.spans) if low < stop and high > start]


def encode_exchanges(tokenizer: Any, pairs: Sequence[tuple[str, str]], style: Style) -> list[Exchange]:
    """Encode pairs of a prompt from `render` and a response, and find where each response begins."""
    encoded = encode(tokenizer, pairs, style, offsets=True)
    exchanges = []
    for (before, _), ids, offsets in zip(pairs, encoded["input_ids"], encoded["offset_mapping"], strict=True):
        prompt_end = len(before.rstrip(" "))
        inside = [index for index, (_, end) in enumerate(offsets) if end > prompt_end]
        first, stop = inside[0], inside[-1] + 1
        # Byte-level tokenizers leave a token's leading space out of its offsets: start at the previous end.
        spans = tuple(
            (min(offsets[i][0], offsets[i - 1][1]) - len(before), offsets[i][1] - len(before))
            for i in range(first, stop)
        )
        exchanges.append(Exchange(tuple(ids[:first]), tuple(ids[first:stop]), spans, tuple(ids[stop:])))
    return exchanges


@dataclass(frozen=True)
class AnswerTokens:
    """How a tokenizer spells the answers after a prompt. All prompts of one style end alike."""

    ending: Ids
    """The last token of the prompt, and all that follows it when the answer is A."""
    paths: tuple[Ids, ...]
    """For each letter, the tokens from the end of the prompt to the one that holds the letter."""
    first_merged: int
    """The first letter that shares one token with the identifier, or 26 if none does."""
    identifier_tokens: Ids
    """If any letter does: every token that begins with the identifier."""


def answer_tokens(tokenizer: Any, format: Format, style: Style, wording: Wording = ENGLISH) -> AnswerTokens:
    """Find the tokens of each letter's answer, by encoding them after a made-up question."""
    probe = Question(id="probe", text="Which?", options=("this", "that"), answer=0)
    before = render(conversation(probe, (), format, "anything", wording), style, tokenizer)
    exchanges = encode_exchanges(
        tokenizer, [(before, response(i, format)) for i in range(len(LETTERS))], style
    )
    at = response(0, format).index(LETTERS[0])
    paths = tuple(exchange.response[: exchange.covering(at, at + 1)[-1] + 1] for exchange in exchanges)
    if len(set(paths)) < len(paths) or len({exchange.prompt for exchange in exchanges}) > 1:
        raise LabError(
            f"The tokenizer of {tokenizer.name_or_path} does not give each letter its own tokens after one "
            f"prompt (format '{format}', style '{style}'). Use the other format or style."
        )
    first = exchanges[0]
    ending = (first.prompt[-1], *first.response, *first.appended)
    for letter, (exchange, path) in enumerate(zip(exchanges, paths, strict=True)):
        if format == "paren" and len(path) - 1 in exchange.covering(0, at):
            piece = tokenizer.convert_ids_to_tokens(path[-1])
            stem = piece[: piece.rindex(IDENTIFIER) + 1]
            family = sorted(i for token, i in tokenizer.get_vocab().items() if token.startswith(stem))
            return AnswerTokens(ending, paths, letter, tuple(family))
    return AnswerTokens(ending, paths, len(LETTERS), ())
