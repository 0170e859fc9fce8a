"""The user's labelled questions: where they come from, and which of them may be fitted on."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from alignment_lab.config.training import WORD_PICKING
from alignment_lab.errors import LabError
from alignment_lab.eval.task_loader import TaskLoader
from alignment_lab.progress import say
from alignment_lab.questions.overlap import all_hashes, hashes, without_hashes
from alignment_lab.questions.question import Question, Task
from alignment_lab.questions.tasks import (
    QuestionSource,
    load_training_split,
    load_validation_split,
    read_questions,
)

_SPLITS = {"train": load_training_split, "validation": load_validation_split}


def read_labelled(source: QuestionSource, name: str, loader: TaskLoader) -> list[Task]:
    """Read the labelled questions for each of the loader's tasks. A file serves all of them."""
    config = loader.config
    if isinstance(source, str) and source in _SPLITS:
        return [Task(name, _split_of(entry, source, loader)) for entry in config.tasks]
    questions = read_questions(
        source, columns=config.columns, answer_base=config.answer_base, encoding=config.encoding
    )
    return [Task(name, tuple(questions))] * len(config.tasks)


def usable(
    labelled: Task, task: Task, shown: Iterable[Question], trained: Collection[str], subjects: Collection[str]
) -> Task:
    """Add the task's instruction, and drop each question that is scored, shown, trained on or repeated.

    If the task is limited to some `subjects`, questions of other subjects are dropped too.
    """
    asked = [
        question.with_instruction(task.instruction)
        for question in labelled.questions
        if not subjects or question.subject in ("", *subjects)
    ]
    taken = all_hashes([*(task.population or task.questions), *shown]) | set(trained)
    distinct: dict[str, Question] = {}
    for question in without_hashes(asked, taken):
        distinct.setdefault(hashes(question)[0], question)
    left_out = len(labelled.questions) - len(distinct)
    why = f"in {task.name}, demonstrated, trained on{', of other subjects' * bool(subjects)} or repeated"
    if not distinct:
        raise LabError(f"{labelled.name}: every question is {why}. Give --labelled other questions.")
    if left_out:
        say(f"{labelled.name}: left out {left_out:,} of {len(labelled.questions):,} that are {why}.")
    return replace(labelled, questions=tuple(distinct.values()))


def _split_of(entry: str, split: str, loader: TaskLoader) -> tuple[Question, ...]:
    config, questions = loader.config, None
    if loader.in_memory is None and entry != WORD_PICKING:
        questions = _SPLITS[split](
            entry,
            config.data_for(entry),
            columns=config.columns,
            answer_base=config.answer_base,
            encoding=config.encoding,
        )
    if not questions:
        raise LabError(
            f"--labelled {split}: the task {entry} has no {split} split to fit on. "
            "Give --labelled a file of other questions with their answers."
        )
    return tuple(questions)
