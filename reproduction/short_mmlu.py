"""MMLU's short questions as a task of their own, since a CPU's time goes with their length."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from alignment_lab.questions.overlap import without
from alignment_lab.questions.question import LETTERS, Question
from alignment_lab.questions.sampling import stratified_order
from alignment_lab.questions.tasks import load_task
from alignment_lab.storage import write_text

MAX_CHARACTERS = 180
SCORED, LABELLED, SHOTS = 1000, 200, 5
_TASK = "questions: scored.jsonl\ndemonstrations: shown.jsonl\nordered: true\n"


def write_task(mmlu: Path | None, folder: Path) -> None:
    """Write mmlu.yaml with its two files, and labelled.jsonl. No question is in two of them."""
    task = load_task("mmlu", mmlu)
    scored = stratified_order(_short(task.questions), seed=0)[:SCORED]
    subjects = {question.subject for question in scored}
    solved = [each for each in without(task.demonstrations, task.questions) if each.subject in subjects]
    by_length = sorted(solved, key=lambda question: (question.subject, _length(question), question.text))
    shown = [each for _, same in groupby(by_length, lambda q: q.subject) for each in list(same)[:SHOTS]]
    labelled = stratified_order(without(_short(solved), shown), seed=0)[:LABELLED]
    for name, questions in {"scored": scored, "shown": shown, "labelled": labelled}.items():
        write_text(folder / f"{name}.jsonl", "".join(map(_line, questions)))
    write_text(folder / "mmlu.yaml", _TASK)


def _length(question: Question) -> int:
    return len(question.text) + sum(map(len, question.options))


def _short(questions: Iterable[Question]) -> Sequence[Question]:
    return [question for question in questions if _length(question) <= MAX_CHARACTERS]


def _line(question: Question) -> str:
    row = {
        "id": question.id,
        "subject": question.subject,
        "question": question.text,
        "choices": question.options,
    }
    return json.dumps(row | {"answer": LETTERS[question.answer]}) + "\n"
