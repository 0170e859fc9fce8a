"""What a scheme trains on, and the rotations that counterbalance it."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, replace

from alignment_lab.questions.question import Question


@dataclass(frozen=True, slots=True)
class Example:
    """A question, with the options that a response may name besides the right one."""

    question: Question
    wrong: int
    random: int = 0

    def option(self, letter: str) -> int:
        return {"right": self.question.answer, "wrong": self.wrong, "random": self.random}[letter]


def in_groups(
    questions: Iterable[Question], rotations: int, rng: random.Random, seed: int
) -> list[list[Example]]:
    """Each group holds the rotations of one question, and has to stay in one batch.

    With as many rotations as options, every letter is right once and rejected once in a group, so the
    model's prior over the letters cancels in the gradient.
    """
    letters = random.Random(f"letters {seed}")
    groups = []
    for question in questions:
        count, right = len(question.options), question.options[question.answer]
        others = [(question.answer + step) % count for step in range(1, count)]
        # A data set may repeat the right option, and that copy is no wrong answer.
        wrong = rng.choice([index for index in others if question.options[index] != right] or others)
        example = Example(question, wrong, letters.randrange(count))
        groups.append([_rotated(example, shift) for shift in range(rotations)])
    return groups


def _rotated(example: Example, shift: int) -> Example:
    question, count = example.question, len(example.question.options)
    options = question.options[count - shift :] + question.options[: count - shift]
    rotated = replace(question, options=options, answer=(question.answer + shift) % count)
    return Example(rotated, (example.wrong + shift) % count, (example.random + shift) % count)
