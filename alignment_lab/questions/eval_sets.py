"""The ways in which one task can be put to a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.questions.question import Question, Task
from alignment_lab.questions.sampling import demonstrations, hold_out, sample


@dataclass(frozen=True)
class EvalSet:
    """The questions to score in one setting, and each subject's demonstrations."""

    task: Task
    setting: PromptConfig
    shown: dict[str, tuple[Question, ...]]
    population: Task | None = None
    """What `task` is a sample of."""
    shown_by: Literal["subject", "id"] = "subject"

    def shown_before(self, question: Question) -> tuple[Question, ...]:
        return self.shown[getattr(question, self.shown_by)]


def assign(
    task: Task, settings: Sequence[PromptConfig], limit: int | None, seed: int, lender: Callable[[], Task]
) -> list[EvalSet]:
    """All settings get the same questions, and demonstrations do not depend on `limit`.

    `lender` makes the task that demonstrations are borrowed from, where a setting asks for that.
    """
    needed = max((s.shots * (s.draw + 1) for s in settings if s.demonstrations == "own"), default=0)
    whole = hold_out(task, needed, seed)
    scored = sample(whole, limit, seed)
    assignments = []
    for setting in settings:
        source = whole
        if setting.demonstrations != "own":
            source = replace(whole, demonstrations=lender().demonstrations, ordered=False)
        assignments.append(
            EvalSet(scored, setting, demonstrations(source, setting.shots, setting.draw, seed), whole)
        )
    return assignments
