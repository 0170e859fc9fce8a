"""Questions from a user's file."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from alignment_lab.errors import LabError
from alignment_lab.questions import options
from alignment_lab.questions.answers import Key, resolve_answers
from alignment_lab.questions.cells import Row, cell_text, excerpt, fold
from alignment_lab.questions.columns import ColumnFinder, Columns
from alignment_lab.questions.question import Question
from alignment_lab.questions.tables import NoHeader, read_rows


def read_questions(
    path: str | Path,
    *,
    columns: Mapping[str, str] | None = None,
    answer_base: int | None = None,
    labelled: bool = True,
) -> list[Question]:
    """The questions of a CSV, TSV, xlsx, JSON, JSON Lines or Parquet file, in its order.

    `columns` maps our names to the file's. `answer_base` is the number of the first option where
    answers are numbers. With `labelled=False` no answers are read, and each `answer` is -1.
    """
    return with_ids(read_unnumbered(Path(path).expanduser(), columns or {}, answer_base, labelled))


def read_unnumbered(
    path: Path, columns: Mapping[str, str], answer_base: int | None, labelled: bool = True
) -> list[Question]:
    """As `read_questions`, but with only the ids that the file gives."""
    if answer_base not in (None, 0, 1):
        raise LabError(f"The answer base is {answer_base!r}. Give 0 or 1: the number of the first option.")
    rows = _rows(path, ColumnFinder(columns, labelled))
    choices = _options(rows)
    answers = [-1] * len(rows)
    if labelled:
        keys = [
            Key(row.place, _text(row, found.answer), each)
            for (row, found), each in zip(rows, choices, strict=True)
        ]
        answers = resolve_answers(keys, answer_base)
    subjects: dict[str, str] = {}
    questions = []
    for (row, found), each, answer in zip(rows, choices, answers, strict=True):
        subject = _text(row, found.subject)
        subject = subjects.setdefault(fold(subject).rstrip("."), subject)
        questions.append(Question(_text(row, found.id), _stem(row, found), each.texts, answer, subject))
    return questions


def with_ids(questions: Iterable[Question], prefix: str = "") -> list[Question]:
    """Makes ids unique. A question without one is numbered within its subject; a repeat gets '#2'."""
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


def _rows(path: Path, finder: ColumnFinder) -> list[tuple[Row, Columns]]:
    try:
        rows = read_rows(path, finder.is_header)
    except NoHeader as error:
        if not error.names:
            raise LabError(f"{path} is empty. Add a header row and one question a row.") from None
        finder.find(tuple(error.names), str(path))  # Says which column is missing.
        raise
    return [(row, finder.find(tuple(row.cells), row.place)) for row in rows]


def _options(rows: list[tuple[Row, Columns]]) -> list[options.Options]:
    for row, found in rows:
        if stray := _text(row, found.unnamed):
            raise LabError(
                f"{row.place}: {excerpt(stray)} follows the options in a column without a name. "
                "Name that column: with the next letter if it holds an option."
            )
    single = ((row.place, row.cells[found.options[0]]) for row, found in rows if len(found.options) == 1)
    joined = [(place, cell) for place, cell in single if options.is_joined(cell)]
    separator = options.find_separator(joined) if joined else ""
    return [
        options.from_cell(row.cells[found.options[0]], separator, row.place)
        if len(found.options) == 1
        else options.from_columns(found.options, [row.cells[name] for name in found.options], row.place)
        for row, found in rows
    ]


def _text(row: Row, column: str | None) -> str:
    return "" if column is None else cell_text(row.cells[column], row.place)


def _stem(row: Row, found: Columns) -> str:
    question, passage = _text(row, found.question), _text(row, found.passage)
    if not question:
        raise LabError(f"{row.place}: the question is empty. Fill it in or remove the row.")
    return f"{passage}\n{question}" if passage else question
