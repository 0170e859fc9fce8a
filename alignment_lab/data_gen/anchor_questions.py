"""The questions on which a KL penalty holds a model's answers still. They need no answers themselves."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from alignment_lab import bundled
from alignment_lab.config.prompt import Style
from alignment_lab.config.training import WORD_PICKING, DataConfig
from alignment_lab.config.wording import Wording
from alignment_lab.data_gen.examples import Example
from alignment_lab.data_gen.masking import ExampleEncoder
from alignment_lab.data_gen.responses import Response
from alignment_lab.data_gen.word_picking import generate
from alignment_lab.errors import LabError
from alignment_lab.questions.files import FileOptions, read_source, with_ids
from alignment_lab.questions.overlap import without
from alignment_lab.questions.question import Question
from alignment_lab.questions.sampling import stratified_order
from alignment_lab.questions.tasks import (
    QuestionSource,
    is_shipped,
    is_yaml,
    load_task,
    load_training_split,
    read_questions,
)
from alignment_lab.questions.tokens import Ids

EMBEDDED = "embedded"
"""The name of the model-written questions in data_gen/anchor_questions.jsonl. No task scores them."""


def load_anchor_questions(
    source: QuestionSource,
    data: Path | None = None,
    *,
    word_picking: DataConfig | None = None,
    columns: Mapping[str, str] | None = None,
    answer_base: int | None = None,
    encoding: str | None = None,
) -> list[Question]:
    """Load a task's training split without its test questions, or all the questions of a file or table.

    The other arguments are those of `load_task`, and the settings with which word picking is generated.
    """
    name = str(source) if isinstance(source, str | PathLike) else ""
    if name == EMBEDDED:
        path = bundled.DATA_GEN / "anchor_questions.jsonl"
        return with_ids(read_source(path, FileOptions(), labelled=False, quiet=True))
    if name == WORD_PICKING:
        settings = word_picking or DataConfig()
        return list(islice(generate(settings, "train", random.Random("anchor")), settings.questions))
    is_file = Path(name).expanduser().exists() and not is_yaml(Path(name))
    if not name or (is_file and not is_shipped(name)):
        return read_questions(source, columns=columns, encoding=encoding, labelled=False)
    options: dict[str, Any] = {"columns": columns, "answer_base": answer_base, "encoding": encoding}
    if (training_split := load_training_split(source, data, **options)) is None:
        raise LabError(
            f"{name} has no training split, and its test questions must stay unseen. Hold the model still on "
            f"a task that has one, such as arc_challenge, on a file of questions, or on '{EMBEDDED}'."
        )
    task = load_task(source, data, **options)
    if not (unseen := without(training_split, task.questions)):
        raise LabError(f"Every training question of {name} is also a test question. Give it others.")
    return [replace(question, subject=question.subject or task.topic) for question in unseen]


def in_anchor_order(questions: Sequence[Question], seed: int) -> list[Question]:
    """Shuffle the questions so that any number of the first ones covers their subjects evenly."""
    return stratified_order(questions, f"anchor {seed}")


def letter_contexts(
    owner: str, questions: Sequence[Question], tokenizer: Any, style: Style, wording: Wording
) -> list[Ids]:
    """Return the tokens of each question's zero-shot prompt and identifier. `owner` is named in messages."""
    examples = [Example(replace(question, answer=0), wrong=1) for question in questions]  # any letter will do
    encoder = ExampleEncoder(examples, tokenizer, style, wording)
    return encoder.before_letter(owner, Response(format="direct", letter="right"))
