"""When two rows are the same question, so that one must not teach the answer to the other."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from alignment_lab.errors import LabError
from alignment_lab.hashing import digest
from alignment_lab.questions.question import Question, Task


def hashes(question: Question) -> list[str]:
    """Hash the text with its options in any order, and the text with its right answer if that is known.

    Two rows that share any hash are the same question. Letter case and spacing do not count. If a task has
    added an instruction, the text is hashed both with it and without.
    """
    options = [_folded(option) for option in question.options]
    texts = dict.fromkeys([question.text.removesuffix(question.instruction), question.text])
    found = []
    for text in map(_folded, texts):
        found.append(digest("\0".join([text, *sorted(options)]).encode()))
        if question.answer >= 0:
            found.append(digest(f"{text}\0{options[question.answer]}".encode()))
    return found


def all_hashes(questions: Iterable[Question]) -> set[str]:
    return {each for question in questions for each in hashes(question)}


def without_hashes(questions: Iterable[Question], taken: Collection[str]) -> list[Question]:
    avoided = set(taken)
    return [question for question in questions if avoided.isdisjoint(hashes(question))]


def without(questions: Iterable[Question], others: Iterable[Question]) -> list[Question]:
    return without_hashes(questions, all_hashes(others))


def decontaminate(task: Task, trained: Collection[str]) -> Task:
    """Remove the questions and demonstrations that have any of these hashes."""
    if not trained:
        return task
    questions = without_hashes(task.questions, trained)
    if not questions:
        raise LabError(
            f"Every question of {task.name} is trained on. Raise data.test_questions, or score others."
        )
    return replace(
        task.keeping(questions),
        demonstrations=tuple(without_hashes(task.demonstrations, trained)),
        n_trained=len(task.questions) - len(questions),
    )


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
