"""A scheme's training rows as tokens. This is the one place that decides which tokens carry loss."""

from collections.abc import Sequence
from typing import Any

from alignment_lab.config.prompt import Style
from alignment_lab.data_gen.examples import Example
from alignment_lab.data_gen.schemes import DpoScheme, Response, Scheme, SftScheme
from alignment_lab.errors import LabError
from alignment_lab.questions.prompts import conversation, render
from alignment_lab.questions.tokens import Exchange, encode_exchanges

IGNORED = -100
TokenRow = dict[str, list[int]]


def token_rows(
    name: str, scheme: Scheme, examples: Sequence[Example], tokenizer: Any, style: Style
) -> list[TokenRow]:
    """`prompt_ids`, with `input_ids` and `labels` for SFT, or `chosen_ids` and `rejected_ids`.

    No EOS is added. An anchored scheme's rows also have `before_letter`.
    """
    prompts = [render(conversation(example.question), style, tokenizer) for example in examples]

    def encoded(response: Response) -> list[tuple[str, Exchange]]:
        texts = [response.text(example) for example in examples]
        exchanges = encode_exchanges(tokenizer, list(zip(prompts, texts, strict=True)), style)
        return list(zip(texts, exchanges, strict=True))

    anchored = scheme.chosen if isinstance(scheme, DpoScheme) else scheme.response
    shown = encoded(anchored)
    if isinstance(scheme, DpoScheme):
        pairs = zip(shown, encoded(scheme.rejected), strict=True)
        rows = [_pair_row(name, chosen, rejected) for (_, chosen), (_, rejected) in pairs]
    else:
        rows = [_sft_row(name, scheme, text, exchange, style) for text, exchange in shown]
    for row, (_, exchange) in zip(rows, shown if scheme.anchor else (), strict=False):
        row["before_letter"] = _before_letter(name, anchored, exchange)
    return rows


def _before_letter(name: str, response: Response, exchange: Exchange) -> list[int]:
    spans = {span.name: span for span in response.spans()}
    letter = exchange.covering(spans["letter"].end - 1, spans["letter"].end)[-1]
    if "identifier" in spans and letter in exchange.covering(
        spans["identifier"].start, spans["identifier"].end
    ):
        raise LabError(
            f"{name} anchors the letter, but this tokenizer makes one token of identifier and letter, so the "
            "anchor would hold the format still too. Set style=plain, or take the anchor off."
        )
    return [*exchange.prompt, *exchange.response[:letter]]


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
