"""Load a task by its shipped name, from a task YAML, from a file of questions, or from memory."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from glob import glob
from os import PathLike
from pathlib import Path

from alignment_lab import bundled
from alignment_lab.config.recipe import task_name
from alignment_lab.errors import LabError, suggestion
from alignment_lab.progress import say
from alignment_lab.questions import memory
from alignment_lab.questions.cells import digest
from alignment_lab.questions.columns import checked_mapping
from alignment_lab.questions.definition import Definition, Hub, read_definition
from alignment_lab.questions.files import FileOptions, read_questions, read_source, with_ids
from alignment_lab.questions.hub import fetch
from alignment_lab.questions.memory import QuestionSource, is_in_memory
from alignment_lab.questions.publishers import read_published
from alignment_lab.questions.question import Question, Task

__all__ = [
    "QuestionSource",
    "is_in_memory",
    "is_shipped",
    "load_task",
    "load_training_split",
    "load_validation_split",
    "read_questions",
]

GENERATED = ("word_picking",)
MAX_DEMONSTRATIONS = 5000


def load_task(
    task: QuestionSource,
    data: Path | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    answer_base: int | None = None,
    encoding: str | None = None,
    labelled: bool | None = True,
) -> Task:
    """Load a task's questions and demonstrations.

    `task` is a shipped name, a task YAML, or anything that `read_questions` reads. Questions in memory make
    a task called "questions". `data` is the folder of the publisher's files, or its parent; without it they
    come from the hub. `columns`, `answer_base` and `encoding` describe a user's own files, and override what
    their task YAML says. With `labelled=None`, a file or a table may have no answers.
    """
    given = FileOptions(columns or {}, answer_base, encoding)
    if not isinstance(task, str | PathLike):
        return Task(memory.NAME, tuple(with_ids(read_source(task, given, labelled=labelled))))
    path = _locate(task)
    if not is_yaml(path):
        return Task(task_name(path), tuple(with_ids(read_source(path, given, labelled=labelled))))
    defined = _open_yaml(path, given, is_shipped(task))
    definition = defined.definition
    question_files, demonstration_files = defined.scored_files(data)
    questions = defined.read(question_files)
    if definition.rows and len(questions) > definition.rows:
        raise LabError(
            f"{path.stem} has {definition.rows:,} questions, but {len(questions):,} were read from "
            f"{question_files[0].parent}. Keep only the task's own files there, one copy of each."
        )
    demonstrations = defined.read(demonstration_files, id_prefix="demonstration/")
    return Task(
        name=path.stem,
        questions=tuple(questions),
        demonstrations=tuple(demonstrations if definition.ordered else _capped(demonstrations)),
        ordered=definition.ordered,
        topic=definition.topic,
        partial=_what_is_missing(questions, definition),
    )


def load_training_split(
    task: QuestionSource,
    data: Path | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    answer_base: int | None = None,
    encoding: str | None = None,
) -> list[Question] | None:
    """Load a task's whole training split, or return None if the task defines none.

    The arguments are those of `load_task`. Each id starts with 'train:'. Publishers repeat some test
    questions in their training splits, and those are still in the list.
    """
    if not isinstance(task, str | PathLike) or not is_yaml(path := _locate(task)):
        return None
    defined = _open_yaml(path, FileOptions(columns or {}, answer_base, encoding), is_shipped(task))
    files = defined.training_files(data)
    return defined.read(files, id_prefix="train:") if files else None


def load_validation_split(
    task: QuestionSource,
    data: Path | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    answer_base: int | None = None,
    encoding: str | None = None,
) -> list[Question] | None:
    """Load all the questions that a task draws demonstrations from, unless those are its training split."""
    if not isinstance(task, str | PathLike) or not is_yaml(path := _locate(task)):
        return None
    defined = _open_yaml(path, FileOptions(columns or {}, answer_base, encoding), is_shipped(task))
    if set(defined.definition.demonstrations) & set(defined.definition.train):
        return None
    return defined.read(defined.scored_files(data)[1], id_prefix="validation:")


def is_shipped(task: QuestionSource) -> bool:
    """Whether `task` is the name of a task whose YAML comes with the package."""
    return isinstance(task, str | PathLike) and str(task) in bundled.names(bundled.TASKS)


@dataclass(frozen=True)
class _TaskYaml:
    """A task's definition, which finds and reads the task's files."""

    path: Path
    definition: Definition
    file_options: FileOptions
    shipped: bool

    def scored_files(self, data: Path | None) -> tuple[list[Path], list[Path]]:
        """Return the files of the questions, and those of the demonstrations."""
        path, definition = self.path, self.definition
        if hub := self._hub_in_use(data):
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
        required_by = None if definition.hub else path
        demonstrations = _matches(folder, definition.demonstrations, required_by)
        if demonstrations:
            demonstrations += _matches(folder, definition.extra_demonstrations)
        return _matches(folder, definition.questions, required_by=path), demonstrations

    def training_files(self, data: Path | None) -> list[Path]:
        """Return the files of the training split, or none if the task defines no such split."""
        path, definition = self.path, self.definition
        hub = self._hub_in_use(data)
        if hub and hub.train:
            return [fetch(path.stem, hub, name) for name in hub.train]
        if not definition.train:
            if definition.hub and definition.hub.train:
                raise LabError(f"{path}: the key 'train' is missing. Name the training files in {data}.")
            return []
        folder = path.parent if hub else _folder(path, definition, data)
        if self.shipped and not _matches(folder, definition.train):
            raise LabError(
                f"{folder} does not hold the training split of {path.stem}: nothing matches "
                f"{', '.join(definition.train)}. Add it there, or remove eval.data.{path.stem} from the "
                "recipe to download the task from the hub."
            )
        return _matches(folder, definition.train, required_by=path)

    def read(self, files: list[Path], id_prefix: str = "") -> list[Question]:
        definition = self.definition
        questions: list[Question] = []
        for file in files:
            if definition.layout:
                questions += read_published(file, definition.layout, self.file_options.encoding)
            else:
                questions += read_source(file, self.file_options, quiet=self.shipped)
        questions = with_ids((each.with_instruction(definition.instruction) for each in questions), id_prefix)
        return _shuffled(questions) if definition.shuffle else questions

    def _hub_in_use(self, data: Path | None) -> Hub | None:
        return self.definition.hub if data is None or not self.definition.questions else None


def _open_yaml(path: Path, given: FileOptions, shipped: bool) -> _TaskYaml:
    """Read a task YAML, and let the user's options override its keys unless it is a shipped one."""
    definition = read_definition(path)
    # One command may score a shipped task and a user's file, and the options are then meant for the file.
    if shipped and given != FileOptions():
        say(f"{path.stem} is a shipped task, so --column, --answer-base and --encoding do not apply to it.")
        given = FileOptions()
    elif definition.layout and (given.columns or given.answer_base is not None):
        say(f"{path} has a layout, so --column and --answer-base do not apply to it.")
    file_options = FileOptions(
        columns=checked_mapping(definition.columns) | checked_mapping(given.columns),
        answer_base=definition.answer_base if given.answer_base is None else given.answer_base,
        encoding=given.encoding or definition.encoding,
    )
    return _TaskYaml(path, definition, file_options, shipped)


def _locate(task: str | PathLike[str]) -> Path:
    if is_shipped(str(task)):
        return bundled.TASKS / f"{task}.yaml"
    path = Path(task).expanduser()
    if not path.exists():
        known = [*bundled.names(bundled.TASKS), *GENERATED]
        remedy = "Check the path." if path.suffix else suggestion(str(task), known)
        raise LabError(f"'{task}' is neither a shipped task nor a file. {remedy}")
    return path


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def _folder(path: Path, definition: Definition, data: Path | None) -> Path:
    """Find the folder from which the paths in a task YAML start."""
    if data is None:
        return path.parent
    data = Path(data).expanduser()
    if not data.is_dir():
        raise LabError(f"{data} is not a folder. Give --data the folder that holds the files of {path.stem}.")
    # Several tasks have the same file names and layout, so only the folder's name shows a mix-up.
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
    """Expand the patterns. If `required_by` names a YAML, each of them must match a file."""
    files: list[Path] = []
    for pattern in patterns:
        literal = folder / Path(pattern).expanduser()
        names = glob(str(Path(pattern).expanduser()), root_dir=folder)  # noqa: PTH207 (may be absolute)
        found = [literal] if literal.is_file() else [folder / name for name in sorted(names)]
        if required_by and not found:
            raise LabError(f"{required_by}: no file matches {literal}. Paths start from the YAML's folder.")
        files += found
    return list(dict.fromkeys(files))


def _shuffled(questions: list[Question]) -> list[Question]:
    return sorted(questions, key=lambda question: digest(question.id))


def _capped(demonstrations: list[Question]) -> list[Question]:
    if len(demonstrations) <= MAX_DEMONSTRATIONS:
        return demonstrations
    return _shuffled(demonstrations)[:MAX_DEMONSTRATIONS]


def _what_is_missing(questions: list[Question], definition: Definition) -> str:
    subjects = len({question.subject for question in questions})
    if definition.subjects and subjects < definition.subjects:
        return f"{subjects} of {definition.subjects} subjects"
    if definition.rows and len(questions) < definition.rows:
        return f"{len(questions):,} of {definition.rows:,} questions"
    return ""
