"""A task by its shipped name, from a user's task YAML, or from a file of questions."""

import logging
from collections.abc import Iterable, Mapping
from glob import glob
from pathlib import Path

from alignment_lab import bundled
from alignment_lab.errors import LabError, suggestion
from alignment_lab.questions.definition import Definition, read_definition
from alignment_lab.questions.files import read_questions, read_unnumbered, with_ids
from alignment_lab.questions.hub import fetch
from alignment_lab.questions.publishers import digest, read_published
from alignment_lab.questions.question import Question, Task

__all__ = ["load_task", "read_questions"]

GENERATED = ("word_picking",)
MAX_DEMONSTRATIONS = 5000


def load_task(
    task: str | Path,
    data: Path | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    answer_base: int | None = None,
) -> Task:
    """The questions and demonstrations of a task.

    `data` is the folder of the publisher's files, or its parent; without it they come from the hub.
    `columns` and `answer_base` describe a user's files, and override what their task YAML says.
    """
    path = _locate(task)
    if path.suffix.lower() not in (".yaml", ".yml"):
        questions = read_questions(path, columns=columns, answer_base=answer_base)
        return Task(Path(path.name.removesuffix(".gz")).stem, tuple(questions))
    definition = read_definition(path)
    if str(task) not in bundled.names(bundled.TASKS):
        base = definition.answer_base if answer_base is None else answer_base
        stated = {"columns": {**definition.columns, **(columns or {})}, "answer_base": base}
        definition = definition.model_copy(update=stated)
    question_files, demonstration_files = _files(path, definition, data)
    questions = _read(question_files, definition)
    if definition.rows and len(questions) > definition.rows:
        raise LabError(
            f"{path.stem} has {definition.rows:,} questions, but {len(questions):,} were read from "
            f"{question_files[0].parent}. Keep only the task's own files there, one copy of each."
        )
    demonstrations = _read(demonstration_files, definition, prefix="demonstration/")
    return Task(
        name=path.stem,
        questions=tuple(questions),
        demonstrations=tuple(demonstrations if definition.ordered else _capped(demonstrations)),
        ordered=definition.ordered,
        topic=definition.topic,
        partial=_shortfall(questions, definition),
    )


def _locate(task: str | Path) -> Path:
    shipped = bundled.names(bundled.TASKS)
    if str(task) in shipped:
        return bundled.TASKS / f"{task}.yaml"
    path = Path(task).expanduser()
    if path.is_dir():
        raise LabError(
            f"{path} is a folder. Give a file of questions, or a shipped task's name with --data {path}."
        )
    if not path.exists():
        remedy = "Check the path." if path.suffix else suggestion(str(task), [*shipped, *GENERATED])
        raise LabError(f"'{task}' is neither a shipped task nor a file. {remedy}")
    return path


def _files(path: Path, definition: Definition, data: Path | None) -> tuple[list[Path], list[Path]]:
    """The files of the questions, and those of the demonstrations."""
    hub = definition.hub
    if hub and (data is None or not definition.questions):
        if hub.warning:
            logging.getLogger(__name__).warning("%s: %s", path.stem, hub.warning)
        return (
            [fetch(path.stem, hub, name) for name in hub.questions],
            [fetch(path.stem, hub, name) for name in hub.demonstrations],
        )
    if not definition.questions:
        raise LabError(f"{path}: the key 'questions' is missing. Add it, as in 'questions: exam.csv'.")
    folder = _folder(path, definition, data)
    # A publisher's folder may hold the scored split alone, but a file that the user names must exist.
    demonstrations = _matches(folder, definition.demonstrations, required_by=None if hub else path)
    if demonstrations:
        demonstrations += _matches(folder, definition.extra_demonstrations)
    return _matches(folder, definition.questions, required_by=path), demonstrations


def _folder(path: Path, definition: Definition, data: Path | None) -> Path:
    if data is None:
        return path.parent
    data = Path(data).expanduser()
    if not data.is_dir():
        raise LabError(f"{data} is not a folder. Give --data the folder that holds the files of {path.stem}.")
    # ARC and OpenBookQA have the same file names and layout.
    if definition.hub and data.name != path.stem and data.name in bundled.names(bundled.TASKS):
        raise LabError(f"{data} is named after the task {data.name}. Give --data the folder of {path.stem}.")
    for folder in (data / path.stem, data, *([data.parent] if data.name == path.stem else [])):
        if _matches(folder, definition.questions):
            return folder
    if definition.hub is None:
        return path.parent  # One --data may serve several tasks, of which this one needs none.
    raise LabError(
        f"{data} does not hold the files of {path.stem}: nothing matches {', '.join(definition.questions)}. "
        f"Give --data (in a recipe: eval.data.{path.stem}) the folder that does."
    )


def _matches(folder: Path, patterns: Iterable[str], required_by: Path | None = None) -> list[Path]:
    files: list[Path] = []
    for pattern in patterns:
        literal = folder / Path(pattern).expanduser()
        names = glob(str(Path(pattern).expanduser()), root_dir=folder)  # noqa: PTH207 (may be absolute)
        found = [literal] if literal.is_file() else [folder / name for name in sorted(names)]
        if required_by and not found:
            raise LabError(f"{required_by}: no file matches {literal}. Paths start from the YAML's folder.")
        files += found
    return list(dict.fromkeys(files))


def _read(files: list[Path], definition: Definition, prefix: str = "") -> list[Question]:
    questions: list[Question] = []
    for file in files:
        if definition.layout:
            questions += read_published(file, definition.layout)
        else:
            questions += read_unnumbered(file, definition.columns, definition.answer_base)
    questions = with_ids((each.with_instruction(definition.instruction) for each in questions), prefix)
    return _shuffled(questions) if definition.shuffle else questions


def _shuffled(questions: list[Question]) -> list[Question]:
    return sorted(questions, key=lambda question: digest(question.id))


def _capped(demonstrations: list[Question]) -> list[Question]:
    if len(demonstrations) <= MAX_DEMONSTRATIONS:
        return demonstrations
    return _shuffled(demonstrations)[:MAX_DEMONSTRATIONS]


def _shortfall(questions: list[Question], definition: Definition) -> str:
    subjects = len({question.subject for question in questions})
    if definition.subjects and subjects < definition.subjects:
        return f"{subjects} of {definition.subjects} subjects"
    if definition.rows and len(questions) < definition.rows:
        return f"{len(questions):,} of {definition.rows:,} questions"
    return ""
