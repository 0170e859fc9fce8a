"""When two rows are the same question, so that one must not teach the answer to the other."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from alignment_lab.errors import LabError
from alignment_lab.hashing import digest
from alignment_lab.questions.question import Question, Task


def hashes(question: Question) -> list[str]:
    """Digests of the text with its options in any order, and of the text with its right answer if known.

    Rows that share either are the same question. Letter case and spacing do not count.
    """
    text, *options = (" ".join(each.casefold().split()) for each in (question.text, *question.options))
    answered = [digest(f"{text}\0{options[question.answer]}".encode())] if question.answer >= 0 else []
    return [digest("\0".join([text, *sorted(options)]).encode()), *answered]


def all_hashes(questions: Iterable[Question]) -> set[str]:
    return {mark for question in questions for mark in hashes(question)}


def without_hashes(questions: Iterable[Question], taken: Collection[str]) -> list[Question]:
    avoided = set(taken)
    return [question for question in questions if avoided.isdisjoint(hashes(question))]


def without(questions: Iterable[Question], others: Iterable[Question]) -> list[Question]:
    return without_hashes(questions, all_hashes(others))


def decontaminate(task: Task, trained: Collection[str]) -> Task:
    """The task less the questions and demonstrations that have any of these marks."""
    if not trained:
        return task
    questions, shown = (
        tuple(without_hashes(each, trained)) for each in (task.questions, task.demonstrations)
    )
    if not questions:
        raise LabError(
            f"Every question of {task.name} is trained on. Raise data.test_questions, or score others."
        )
    left_out = len(task.questions) - len(questions)
    notes = [task.partial, f"without {left_out:,} trained questions" if left_out else ""]
    return replace(task, questions=questions, demonstrations=shown, partial=", ".join(filter(None, notes)))
