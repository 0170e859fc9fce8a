"""A scheme's training rows as text, in the columns that TRL reads."""

import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from alignment_lab.config.prompt import Style
from alignment_lab.data_gen.examples import Example
from alignment_lab.data_gen.schemes import Response, Scheme, SftScheme
from alignment_lab.questions.prompts import conversation, plain_prompt
from alignment_lab.storage import replacing


def write_rows(schemes: Mapping[Path, Scheme], examples: Iterable[Example], style: Style) -> None:
    """A file for each scheme, with strings in the plain style and lists of messages in the chat style.

    The schemes share each prompt, and a response depends on its letters alone, so each is encoded once.
    """
    endings: dict[tuple[int, ...], list[str]] = {}
    with ExitStack() as stack:
        drafts = [stack.enter_context(replacing(path)) for path in schemes]
        files = [stack.enter_context(draft.open("w", encoding="utf-8")) for draft in drafts]
        for example in examples:
            turns = conversation(example.question)
            prompt = json.dumps(plain_prompt(turns).removesuffix(" ") if style == "plain" else turns)
            letters = example.question.answer, example.wrong, example.random
            if letters not in endings:
                endings[letters] = [
                    json.dumps(_responses(scheme, example, style)).removeprefix("{")
                    for scheme in schemes.values()
                ]
            for file, ending in zip(files, endings[letters], strict=True):
                file.write(f'{{"prompt": {prompt}, {ending}\n')


def _responses(scheme: Scheme, example: Example, style: Style) -> dict[str, Any]:
    gap = " " if style == "plain" else ""

    def column(response: Response) -> Any:
        text = gap + response.text(example)
        return text if style == "plain" else [{"role": "assistant", "content": text}]

    if not isinstance(scheme, SftScheme):
        return {"chosen": column(scheme.chosen), "rejected": column(scheme.rejected)}
    spans = [
        {"name": span.name, "start": span.start + len(gap) if span.start else 0, "end": span.end + len(gap)}
        for span in scheme.trained_spans()
    ]
    return {"completion": column(scheme.response), "trained_spans": spans}
