"""A multiple-choice question, and a task made of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from string import ascii_uppercase

from alignment_lab.config.wording import ENGLISH, Wording

LETTERS = ascii_uppercase


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    """Unique within its task, and the same on every load."""
    text: str
    options: tuple[str, ...]
    """From 2 to 26."""
    answer: int
    """Index of the right option, from 0."""
    subject: str = ""
    """Named in the prompt's first line, and the unit of per-subject metrics."""
    instruction: str = ""
    """The task's instruction, if `text` ends with one."""

    def with_instruction(self, instruction: str) -> "Question":
        """Add a line below the question's text, unless the text already ends with it."""
        if not instruction:
            return self
        line = "" if self.text.endswith(f"\n{instruction}") else f"\n{instruction}"
        return replace(self, text=self.text + line, instruction=instruction)

    def rotated(self, shift: int) -> "Question":
        """Move each option `shift` letters on. The last ones come round to the front."""
        options, count = self.options, len(self.options)
        answer = (self.answer + shift) % count if self.answer >= 0 else self.answer
        return replace(self, options=options[count - shift :] + options[: count - shift], answer=answer)


@dataclass(frozen=True)
class Task:
    name: str
    questions: tuple[Question, ...]
    """The questions to score."""
    demonstrations: tuple[Question, ...] = ()
    """Solved examples to draw from. A question sees those of its own subject, if there are any."""
    ordered: bool = False
    """Whether the first demonstrations are the standard ones, to be shown in this order."""
    topic: str = ""
    """What the prompt's first line names for questions without a subject."""
    partial: str = ""
    """What is missing, such as '3 of 57 subjects', when this is not the whole task."""
    wording: Wording = ENGLISH
    """The words around its questions in a prompt."""
    n_trained: int = 0
    """How many questions were left out because a model was trained on them."""
    population: tuple[Question, ...] = ()
    """The questions before any were left out, if some were."""

    @property
    def instruction(self) -> str:
        """The line that the task adds below each question, if any."""
        return self.questions[0].instruction

    @property
    def labelled(self) -> bool:
        """Whether its questions have answers."""
        return self.questions[0].answer >= 0

    def keeping(self, questions: Iterable[Question]) -> "Task":
        """Keep only these questions, and remember the others so that seeded samples are not redrawn."""
        return replace(self, questions=tuple(questions), population=self.population or self.questions)
