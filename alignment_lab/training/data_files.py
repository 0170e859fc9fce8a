"""Writing a scheme's training rows as text, in the columns that stock TRL reads."""

import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from alignment_lab.config.prompt import Style
from alignment_lab.data_gen.examples import Example
from alignment_lab.questions.prompts import conversation, plain_prompt
from alignment_lab.storage import replacing
from alignment_lab.training.objectives.base import Scheme

_FIRST_BYTES = (
    b'{"prompt": "The following are multiple choice questions (with answers)',
    b'{"prompt": [{"role": "user", "content": "The following are multiple choice questions (with answers)',
)


def write_rows(files: Mapping[Path, Scheme], examples: Iterable[Example], style: Style) -> None:
    """Write a JSON Lines file for each scheme: strings in the plain style, messages in the chat style."""
    # Encoding JSON is most of the work. All schemes share a prompt, and the rest of a line depends only on
    # the example's letters, so each of the two is encoded once.
    endings: dict[tuple[int, ...], list[list[str]]] = {}
    with ExitStack() as stack:
        drafts = [stack.enter_context(replacing(path)) for path in files]
        opened = [stack.enter_context(draft.open("w", encoding="utf-8")) for draft in drafts]
        for example in examples:
            turns = conversation(example.question)
            prompt = json.dumps(plain_prompt(turns).removesuffix(" ") if style == "plain" else turns)
            letters = example.question.answer, example.wrong, example.random
            if letters not in endings:
                endings[letters] = [_line_endings(scheme, example, style) for scheme in files.values()]
            for file, its_endings in zip(opened, endings[letters], strict=True):
                for ending in its_endings:
                    file.write(f'{{"prompt": {prompt}, {ending}\n')


def is_data_file(path: Path) -> bool:
    """Say whether `path` is a file that `write_rows` wrote, judging by how it begins."""
    try:
        with path.open("rb") as file:
            return file.read(max(map(len, _FIRST_BYTES))).startswith(_FIRST_BYTES)
    except OSError:
        return False


def _line_endings(scheme: Scheme, example: Example, style: Style) -> list[str]:
    """Return the JSON that follows the prompt in each of an example's lines."""
    return [json.dumps(asdict(row)).removeprefix("{") for row in scheme.text_rows(example, style)]
