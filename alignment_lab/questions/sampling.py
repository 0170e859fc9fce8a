"""Which questions are scored, and which demonstrations each one sees."""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TypeVar

from alignment_lab.errors import LabError, suggestion
from alignment_lab.questions.overlap import hashes, without
from alignment_lab.questions.question import Question, Task

K = TypeVar("K", bound=Hashable)


def stratified_order(questions: Sequence[Question], seed: int | str) -> list[Question]:
    """Shuffle so that the first k, for any k, are a sample stratified by subject and then by answer."""
    rng = random.Random(seed)
    shuffled = rng.sample(list(questions), len(questions))
    subjects = _grouped(shuffled, lambda question: question.subject).values()
    return _interleave([_interleave(list(_grouped(s, lambda q: q.answer).values())) for s in subjects])


def sample(task: Task, limit: int | None, seed: int) -> Task:
    """Keep at most `limit` questions, in the task's order. A smaller limit gives a subset of a larger one."""
    if limit is None or limit >= len(task.questions):
        return task
    chosen = {
        question.id for question in _first_still_in(task, task.population or task.questions, seed, limit)
    }
    return task.keeping(question for question in task.questions if question.id in chosen)


def hold_out(task: Task, count: int, seed: int) -> Task:
    """Give a task that has no demonstrations `count` of its own questions, which are then not scored."""
    if task.demonstrations or not count:
        return task
    distinct = {hashes(question)[-1]: question for question in task.population or task.questions}
    *held, _ = _first_still_in(task, list(distinct.values()), f"held out {seed}", count + 1)
    if len(held) < count:
        raise LabError(
            f"{task.name} has no demonstrations of its own, so {count} of its questions must be held out, "
            f"but it has only {len(held) + 1}. Ask for fewer shots, or add questions."
        )
    demonstrations = tuple(replace(question, subject="") for question in held)
    return replace(task.keeping(without(task.questions, held)), demonstrations=demonstrations)


def _first_still_in(
    task: Task, population: Sequence[Question], seed: int | str, count: int
) -> list[Question]:
    """The order is drawn over the whole population, so leaving some out does not redraw the rest."""
    present = {question.id for question in task.questions}
    return [question for question in stratified_order(population, seed) if question.id in present][:count]


def demonstrations(task: Task, shots: int, draw: int, seed: int) -> dict[str, tuple[Question, ...]]:
    """Choose `shots` demonstrations for each subject. None of them is a question that it will precede.

    Draw 0 is the task's standard set, if it has one. Draws share no demonstration while the supply lasts.
    """
    asked = _grouped(task.questions, lambda question: question.subject)
    if not shots:
        return dict.fromkeys(asked, ())
    by_subject = _grouped(task.demonstrations, lambda question: question.subject)
    shared = [subject for subject in asked if subject not in by_subject]
    pools = [([subject], by_subject[subject]) for subject in asked if subject in by_subject]
    if shared:
        pools.append((shared, list(task.demonstrations)))

    chosen: dict[str, tuple[Question, ...]] = {}
    for subjects, pool in pools:
        pool = without(pool, (question for subject in subjects for question in asked[subject]))
        if len(pool) < shots:
            where = f" for {subjects[0]}" if subjects[0] else ""
            raise LabError(
                f"{task.name} has {len(pool)} demonstrations{where}, and {shots} shots were asked for. "
                "Ask for fewer."
            )
        chosen |= dict.fromkeys(subjects, _draw(pool, shots, draw, seed, task.ordered))
    return chosen


def pooled(task: Task) -> Task:
    """Treat the task as one subject, so that a single set of demonstrations serves all its questions."""
    subjects = {question.subject for question in task.questions}
    own = tuple(question for question in task.demonstrations if question.subject in subjects)
    return replace(
        task,
        questions=tuple(replace(question, subject="") for question in task.questions),
        demonstrations=own or task.demonstrations,
        ordered=task.ordered and len(subjects) == 1,
        topic=(min(subjects).replace("_", " ") if len(subjects) == 1 else "") or task.topic,
    )


def of_subjects(task: Task, subjects: Sequence[str]) -> Task:
    """Keep the questions of these subjects, or of all if none is named."""
    known = {question.subject for question in task.questions}
    for unknown in set(subjects) - known:
        raise LabError(f"{task.name} has no subject '{unknown}'. {suggestion(unknown, known)}")
    if not subjects or known == set(subjects):
        return task
    questions = tuple(question for question in task.questions if question.subject in subjects)
    return replace(task, questions=questions, partial=f"only {len(subjects)} of its subjects")


def _draw(pool: list[Question], shots: int, draw: int, seed: int, ordered: bool) -> tuple[Question, ...]:
    if ordered and draw < len(pool) // shots:
        return tuple(pool[draw * shots : (draw + 1) * shots])
    for index in range(draw + 1):
        if index % (len(pool) // shots) == 0:
            left = pool
        order = stratified_order(left, f"{seed} {index}")
        picked, left = order[:shots], order[shots:]
    # In stratified order the answers alternate, a pattern that a model could continue.
    return tuple(random.Random(f"{seed} {draw}").sample(picked, shots))


def _grouped(questions: Sequence[Question], key: Callable[[Question], K]) -> dict[K, list[Question]]:
    groups = defaultdict(list)
    for question in questions:
        groups[key(question)].append(question)
    return dict(groups)


def _interleave(groups: Sequence[list[Question]]) -> list[Question]:
    """Take one from each group, and then from each in proportion to its size (the Sainte-Lague rule)."""
    ranked = [
        ((rank + 0.5) / len(group) if rank else 0.0, question)
        for group in groups
        for rank, question in enumerate(group)
    ]
    return [question for _, question in sorted(ranked, key=lambda pair: pair[0])]
