"""A scheme's training rows as text, in the columns that TRL reads."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from alignment_lab.data_gen.examples import Example
from alignment_lab.data_gen.schemes import Response, Scheme, SftScheme
from alignment_lab.questions.prompts import Style, conversation, plain_prompt
from alignment_lab.storage import replacing


def text_row(scheme: Scheme, example: Example, style: Style) -> dict[str, Any]:
    """Strings in the plain style, and lists of messages in the chat style."""
    turns = conversation(example.question)
    gap = " " if style == "plain" else ""

    def column(response: Response) -> Any:
        text = gap + response.text(example)
        return text if style == "plain" else [{"role": "assistant", "content": text}]

    prompt = plain_prompt(turns).removesuffix(gap) if style == "plain" else turns
    if not isinstance(scheme, SftScheme):
        return {"prompt": prompt, "chosen": column(scheme.chosen), "rejected": column(scheme.rejected)}
    spans = [
        {"name": span.name, "start": span.start + len(gap) if span.start else 0, "end": span.end + len(gap)}
        for span in scheme.trained_spans()
    ]
    return {"prompt": prompt, "completion": column(scheme.response), "trained_spans": spans}


def write_rows(scheme: Scheme, examples: Iterable[Example], style: Style, path: Path) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(text_row(scheme, example, style)) + "\n" for example in examples)
