"""Writing a scheme's training rows as text, in the columns that stock TRL reads."""

import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from alignment_lab.config.prompt import Style
from alignment_lab.config.wording import ENGLISH, Wording
from alignment_lab.data_gen.examples import Example
from alignment_lab.questions.prompts import conversation, plain_prompt
from alignment_lab.questions.question import Question
from alignment_lab.storage import replacing
from alignment_lab.training.objectives.base import Scheme

_MARK = "<text>"


def write_rows(
    files: Mapping[Path, Scheme], examples: Iterable[Example], style: Style, wording: Wording = ENGLISH
) -> None:
    """Write a JSON Lines file for each scheme: strings in the plain style, messages in the chat style."""
    # Encoding JSON is most of the work. All schemes share a prompt, and the rest of a line depends only on
    # the example's letters, so each of the two is encoded once.
    endings: dict[tuple[int, ...], list[list[str]]] = {}
    with ExitStack() as stack:
        drafts = [stack.enter_context(replacing(path)) for path in files]
        opened = [stack.enter_context(draft.open("w", encoding="utf-8")) for draft in drafts]
        for example in examples:
            turns = conversation(example.question, wording=wording)
            prompt = json.dumps(plain_prompt(turns).removesuffix(" ") if style == "plain" else turns)
            letters = example.question.answer, example.wrong, example.random
            if letters not in endings:
                endings[letters] = [_line_endings(scheme, example, style) for scheme in files.values()]
            for file, its_endings in zip(opened, endings[letters], strict=True):
                for ending in its_endings:
                    file.write(f'{{"prompt": {prompt}, {ending}\n')


def is_data_file(path: Path, wording: Wording) -> bool:
    """Say whether `write_rows` wrote `path`, with this wording or the default, judging by how it begins."""
    starts = tuple(start for each in (wording, ENGLISH) for start in _first_bytes(each))
    try:
        with path.open("rb") as file:
            return file.read(max(map(len, starts))).startswith(starts)
    except OSError:
        return False


def _first_bytes(wording: Wording) -> list[bytes]:
    """How a line begins in each style, up to the topic or else the question."""
    found = []
    for topic in [_MARK] if wording.header_without_topic is None and wording != ENGLISH else [_MARK, ""]:
        turns = conversation(Question("", _MARK, (), 0), topic=topic, wording=wording)
        lines = (json.dumps({"prompt": prompt}) for prompt in (plain_prompt(turns), turns))
        found += [line.partition(_MARK)[0].encode() for line in lines]
    return found


def _line_endings(scheme: Scheme, example: Example, style: Style) -> list[str]:
    """Return the JSON that follows the prompt in each of an example's lines."""
    return [json.dumps(asdict(row)).removeprefix("{") for row in scheme.text_rows(example, style)]
