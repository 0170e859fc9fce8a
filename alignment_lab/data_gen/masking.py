"""A scheme's training rows as tokens. This is the one place that decides which tokens carry loss."""

from collections.abc import Sequence
from typing import Any

from alignment_lab.data_gen.schemes import DpoScheme, Response, Scheme, SftScheme
from alignment_lab.data_gen.word_picking import Example
from alignment_lab.errors import LabError
from alignment_lab.questions.prompts import Style, conversation, render
from alignment_lab.questions.tokens import Exchange, encode_exchanges

IGNORED = -100
TokenRow = dict[str, list[int]]


def token_rows(
    name: str, scheme: Scheme, examples: Sequence[Example], tokenizer: Any, style: Style
) -> list[TokenRow]:
    """`prompt_ids`, with `input_ids` and `labels` for SFT, or `chosen_ids` and `rejected_ids`. No EOS."""
    prompts = [render(conversation(example.question), style, tokenizer) for example in examples]

    def encoded(response: Response) -> list[tuple[str, Exchange]]:
        texts = [response.text(example.question.answer, example.wrong) for example in examples]
        exchanges = encode_exchanges(tokenizer, list(zip(prompts, texts, strict=True)), style)
        return list(zip(texts, exchanges, strict=True))

    if isinstance(scheme, DpoScheme):
        pairs = zip(encoded(scheme.chosen), encoded(scheme.rejected), strict=True)
        return [_pair_row(name, chosen, rejected) for (_, chosen), (_, rejected) in pairs]
    return [_sft_row(name, scheme, text, exchange, style) for text, exchange in encoded(scheme.response)]


def _sft_row(name: str, scheme: SftScheme, text: str, exchange: Exchange, style: Style) -> TokenRow:
    wanted = {index for span in scheme.trained_spans() for index in range(span.start, span.end)}
    labels = [IGNORED] * len(exchange.prompt)
    for token, (start, end) in zip(exchange.response, exchange.spans, strict=True):
        # The space before the response counts as part of its first character.
        characters = range(max(start, 0), max(end, 1))
        trained = not wanted.isdisjoint(characters)
        if trained and any(index not in wanted and text[index] != " " for index in characters):
            plain = "Set style=plain, where the space before the response keeps them apart, or leave"
            raise LabError(
                f"{name} trains only the {' and '.join(scheme.spans)} of '{text}', but this tokenizer makes "
                f"one token of '{text[characters.start : characters.stop]}'. "
                f"{plain if style == 'chat' else 'Leave'} {name} out of schemes."
            )
        labels.append(token if trained else IGNORED)
    return {
        "prompt_ids": list(exchange.prompt),
        "input_ids": [*exchange.prompt, *exchange.response],
        "labels": labels,
    }


def _pair_row(name: str, chosen: Exchange, rejected: Exchange) -> TokenRow:
    if chosen.prompt != rejected.prompt:
        raise LabError(
            f"{name}: this tokenizer merges the end of the prompt with one of the two responses, so they "
            "would be compared after different prompts. Use the other style, or another response format."
        )
    return {
        "prompt_ids": list(chosen.prompt),
        "chosen_ids": list(chosen.response),
        "rejected_ids": list(rejected.response),
    }
