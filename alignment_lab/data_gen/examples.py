"""Training examples, their counterbalanced groups, and the order in which training reads them."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from alignment_lab.questions.question import Question

LetterChoice = Literal["right", "wrong", "random"]


@dataclass(frozen=True, slots=True)
class Example:
    """A question, with one wrong and one random option for responses that do not name the right one."""

    question: Question
    wrong: int
    random: int = 0

    def option(self, letter: LetterChoice) -> int:
        """Return the index of the right, the wrong or the random option."""
        return {"right": self.question.answer, "wrong": self.wrong, "random": self.random}[letter]


Group = list[Example]
"""The rotations of one question's options, the question as it was given first. They share a batch."""


def in_groups(questions: Iterable[Question], rotations: int, rng: random.Random, seed: int) -> list[Group]:
    """Make a group of `rotations` examples from each question.

    With as many rotations as options, every letter is right once and rejected once in a group, so the
    model's prior over the letters cancels in the gradient.
    """
    letters = random.Random(f"letters {seed}")
    groups = []
    for question in questions:
        count, right = len(question.options), question.options[question.answer]
        others = [(question.answer + step) % count for step in range(1, count)]
        # A data set may repeat the right option, and that copy must not serve as the wrong answer.
        wrong = rng.choice([index for index in others if question.options[index] != right] or others)
        example = Example(question, wrong, letters.randrange(count))
        groups.append([_rotated(example, shift) for shift in range(rotations)])
    return groups


def _rotated(example: Example, shift: int) -> Example:
    question, count = example.question.rotated(shift), len(example.question.options)
    return Example(question, (example.wrong + shift) % count, (example.random + shift) % count)


@dataclass(frozen=True)
class TrainingOrder:
    """The indices of the examples that training reads, from position `start` up to position `stop`.

    The first epoch reads the examples as they are listed, and each later one shuffles whole groups. The
    indices are generated on demand, so a long training takes no more memory than a short one.
    """

    groups: int
    group_size: int
    seed: int
    stop: int
    start: int = 0

    def __len__(self) -> int:
        return self.stop - self.start

    def __iter__(self) -> Iterator[int]:
        return islice(self._epochs(), self.start, self.stop)

    def _epochs(self) -> Iterator[int]:
        rng = random.Random(f"epochs {self.seed}")
        yield from range(self.groups * self.group_size)
        while True:
            for group in rng.sample(range(self.groups), self.groups):
                yield from range(group * self.group_size, (group + 1) * self.group_size)
