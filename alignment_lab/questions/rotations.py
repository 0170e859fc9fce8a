"""The same questions with their options rotated, so that each option stands once under each letter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from alignment_lab.questions.encoded import EncodedEvalSet, EncodedQuestion
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.question import Question
from alignment_lab.questions.references import can_move

Encode = Callable[[EvalSet], EncodedEvalSet]


@dataclass(frozen=True)
class Rotations:
    encoded: EncodedEvalSet | None
    """Rotations 1 to K - 1 of each question that can move, in that order. None if no question can."""
    n_fixed: int
    """How many questions are left as they are because their options cannot move."""
    n_too_long: int
    """How many are left because some rotation does not fit the context with the same demonstrations."""


_known: WeakKeyDictionary[EncodedEvalSet, Rotations] = WeakKeyDictionary()


def rotations_of(encoded: EncodedEvalSet, encode: Encode) -> Rotations:
    """Encode the rotations, once for all the checkpoints that share `encoded`."""
    if encoded not in _known:
        _known[encoded] = _encode_rotations(encoded, encode)
    return _known[encoded]


def rotated_id(question_id: str, shift: int) -> str:
    return f"{question_id} rotated by {shift}"


def rotated(question: Question, shift: int) -> Question:
    return replace(question.rotated(shift), id=rotated_id(question.id, shift))


def _encode_rotations(encoded: EncodedEvalSet, encode: Encode) -> Rotations:
    movable = [item for item in encoded.items if can_move(item.question)]
    n_fixed = len(encoded.items) - len(movable)
    if not movable:
        return Rotations(None, n_fixed, 0)
    every = encode(_every_rotation(encoded.eval_set, movable))
    by_id = {item.question.id: item for item in every.items}
    kept: list[EncodedQuestion] = []
    n_too_long = 0
    for item in movable:
        ids = [rotated_id(item.question.id, shift) for shift in range(1, len(item.question.options))]
        if all(each in by_id and by_id[each].shots == item.shots for each in ids):
            kept += [by_id[each] for each in ids]
        else:
            n_too_long += 1
    return Rotations(replace(every, items=tuple(kept), skipped=()) if kept else None, n_fixed, n_too_long)


def _every_rotation(eval_set: EvalSet, items: Sequence[EncodedQuestion]) -> EvalSet:
    """Give each rotation the demonstrations that its question kept. Rotation 0 is known to fit."""
    questions, shown = [], {}
    for item in items:
        for shift in range(len(item.question.options)):
            questions.append(rotated(item.question, shift))
            shown[questions[-1].id] = eval_set.shown_before(item.question)[: item.shots]
    return EvalSet(replace(eval_set.task, questions=tuple(questions)), eval_set.prompt, shown, shown_by="id")
