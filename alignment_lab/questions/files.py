"""Turn the rows of a user's file, or of a table in memory, into questions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

from alignment_lab.errors import LabError
from alignment_lab.progress import say
from alignment_lab.questions import memory
from alignment_lab.questions.answers import WrittenAnswer, resolve_answers
from alignment_lab.questions.cells import ClassLabel, Row, cell_text, fold
from alignment_lab.questions.columns import ColumnFinder, Columns, listed, no_column_error, plain
from alignment_lab.questions.contents import check_encoding
from alignment_lab.questions.letters import without_letters
from alignment_lab.questions.memory import QuestionSource
from alignment_lab.questions.options import Options, read_options, shuffled_order
from alignment_lab.questions.question import LETTERS, Question
from alignment_lab.questions.tables import NoHeader, read_rows

_TOO_MANY_FOR_CHANCE = 20


@dataclass(frozen=True)
class FileOptions:
    """What the user says about their files with `--column`, `--answer-base` and `--encoding`."""

    columns: Mapping[str, str] = field(default_factory=dict)
    answer_base: int | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        check_encoding(self.encoding)
        if self.answer_base not in (None, 0, 1):
            raise LabError(
                f"The answer base is {self.answer_base!r}. Give 0 or 1: the number of the first option."
            )


def read_questions(
    source: QuestionSource,
    *,
    columns: Mapping[str, str] | None = None,
    answer_base: int | None = None,
    encoding: str | None = None,
    labelled: bool = True,
) -> list[Question]:
    """Read questions in their order, and print which columns were used.

    `source` is a CSV, TSV, xlsx, JSON, JSON Lines or Parquet file, a folder from `save_to_disk`, a pandas
    DataFrame, a `datasets.Dataset` or a list of dicts. `columns` maps our names to yours. `answer_base` is
    the number of the first option where answers are numbers. `encoding` is that of a text file that is not
    UTF-8. With `labelled=False` no answers are read, and each `answer` is -1.
    """
    return with_ids(read_source(source, FileOptions(columns or {}, answer_base, encoding), labelled=labelled))


def read_source(
    source: QuestionSource, given: FileOptions, *, labelled: bool | None = True, quiet: bool = False
) -> list[Question]:
    """Read questions as `read_questions` does, but leave the id empty where the source has none.

    With `labelled=None`, answers are read if any row has one.
    """
    finder = ColumnFinder(given.columns, labelled is not False)
    if isinstance(source, str | PathLike):
        name, rows = str(source), _file_rows(Path(source).expanduser(), finder, given.encoding)
    else:
        name, rows = memory.NAME, memory.memory_rows(source)
    rows = [_unnested(row) for row in rows]
    columns = [finder.find(row) for row in rows]
    texts = [_question_text(row, found) for row, found in zip(rows, columns, strict=True)]
    options = without_letters(read_options(rows, columns), texts)
    if labelled is None:
        cells = (_text(row, found.answer) for row, found in zip(rows, columns, strict=True))
        labelled = any(each.scores for each in options) or any(cells)
    answers = _answers(rows, columns, options, given.answer_base) if labelled else [-1] * len(rows)

    spellings: dict[str, str] = {}  # 'Art' and 'art.' are one subject, spelled as in its first row.
    questions = []
    for row, found, text, each, answer in zip(rows, columns, texts, options, answers, strict=True):
        subject = _text(row, found.subject)
        subject = spellings.setdefault(fold(subject).rstrip("."), subject)
        question = Question(_text(row, found.id), text, each.texts, answer, subject)
        questions.append(_shuffled(question) if each.shuffle else question)
    if not quiet:
        say(f"{name}: {_describe(rows, columns, options)}{_same_answer_note(questions)}")
    return questions


def with_ids(questions: Iterable[Question], prefix: str = "") -> list[Question]:
    """Make ids unique. A question without one is numbered within its subject, and a repeat gets '#2'."""
    positions: Counter[str] = Counter()
    repeats: Counter[str] = Counter()
    numbered = {}
    for question in questions:
        positions[question.subject] += 1
        number = positions[question.subject]
        name = unique = prefix + (question.id or f"{question.subject}/{number}".removeprefix("/"))
        while unique in numbered:
            repeats[name] += 1
            unique = f"{name}#{repeats[name] + 1}"
        numbered[unique] = replace(question, id=unique)
    return list(numbered.values())


def _file_rows(path: Path, finder: ColumnFinder, encoding: str | None) -> list[Row]:
    try:
        return read_rows(path, finder.is_header, encoding)
    except NoHeader as error:
        if not error.names:
            raise LabError(f"{path} is empty. Add a header row and one question a row.") from None
        finder.find(Row(str(path), dict.fromkeys(error.names, "")))  # Says which column is missing.
        raise


def _unnested(row: Row) -> Row:
    """Flatten AI2's layout, in which the question is an object that holds its stem and its choices."""
    nested = row.cells.get("question")
    if isinstance(nested, dict) and "stem" in nested:
        inner = {name: cell for name, cell in nested.items() if name != "stem"}
        return Row(row.place, inner | row.cells | {"question": nested["stem"]})
    return row


def _text(row: Row, column: str | None) -> str:
    return "" if column is None else cell_text(row.cells[column], row.place)


def _question_text(row: Row, found: Columns) -> str:
    question, passage = _text(row, found.question), _text(row, found.passage)
    if not question:
        raise LabError(f"{row.place}: the question is empty. Fill it in or remove the row.")
    return f"{passage}\n{question}" if passage else question


def _answers(
    rows: Sequence[Row], columns: Sequence[Columns], options: Sequence[Options], base: int | None
) -> list[int]:
    """Find each row's right option, from its answer column or else from the options' own scores."""
    written = {
        index: WrittenAnswer(_answer_text(row, found.answer, base), each)
        for index, (row, found, each) in enumerate(zip(rows, columns, options, strict=True))
        if found.answer is not None
    }
    named = dict(zip(written, resolve_answers(list(written.values()), base), strict=True))
    answers = []
    for index, (row, each) in enumerate(zip(rows, options, strict=True)):
        if index not in named and not each.scores:
            raise no_column_error("answer", row.cells, row.place)
        answer = each.right_by_score() if each.scores else named[index]
        if named.get(index, answer) != answer:
            raise LabError(f"{row.place}: the answer is not the option that is marked as right. Correct it.")
        answers.append(answer)
    return answers


def _answer_text(row: Row, column: str, base: int | None) -> str:
    cell = row.cells[column]
    return str(cell.number) if isinstance(cell, ClassLabel) and base == 0 else _text(row, column)


def _shuffled(question: Question) -> Question:
    order = shuffled_order(question.text, question.options)
    answer = order.index(question.answer) if question.answer >= 0 else -1
    return replace(question, options=tuple(question.options[index] for index in order), answer=answer)


def _describe(rows: Sequence[Row], columns: Sequence[Columns], options: Sequence[Options]) -> str:
    """Say which columns were used, as what, and which were ignored."""
    roles = {name: role for found in dict.fromkeys(columns) for name, role in found.roles().items()}
    names = dict.fromkeys(name for row in rows for name in row.cells)
    used = [
        listed([name]) + ("" if roles[name] in (plain(name), "options") else f" as {roles[name]}")
        for name in names
        if name in roles
    ]
    ignored = listed(name for name in names if name not in roles) or "no column"
    shuffled = " Options are shuffled." if any(each.shuffle for each in options) else ""
    return f"used {', '.join(used)}; ignored {ignored}.{shuffled}"


def _same_answer_note(questions: Sequence[Question]) -> str:
    answers = {question.answer for question in questions}
    if len(questions) < _TOO_MANY_FOR_CHANCE or len(answers) > 1 or -1 in answers:
        return ""
    return (
        f" Every answer is {LETTERS[answers.pop()]}, so a model that favours that letter will look accurate."
    )
