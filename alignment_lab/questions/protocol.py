"""The ways in which one task can be put to a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any, Literal

from alignment_lab.questions.prompts import Format, Style
from alignment_lab.questions.question import Question, Task
from alignment_lab.questions.sampling import demonstrations, hold_out, sample


@dataclass(frozen=True)
class Setting:
    shots: int = 0
    format: Format = "paren"
    style: Style = "plain"
    demonstrations: str = "own"
    """Where they come from: the task's `own`, or `word_picking` for the paper's ICL-Mismatch."""
    draw: int = 0
    """Which set of demonstrations."""

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Setting":
        return cls(**{field.name: row[field.name] for field in fields(cls)})

    def __str__(self) -> str:
        borrowed = "" if self.demonstrations == "own" else f"-{self.demonstrations}"
        draw = f"-draw{self.draw}" if self.draw else ""
        return f"{self.shots}shot-{self.format}-{self.style}{borrowed}{draw}"


def settings_grid(
    shots: Sequence[int],
    formats: Sequence[Format],
    styles: Sequence[Style],
    sources: Sequence[str],
    draws: int,
) -> list[Setting]:
    """Every combination, but zero-shot only once, as it has no demonstrations to vary."""
    return [
        Setting(count, format, style, source, draw)
        for style, format, count in product(styles, formats, shots)
        for source, draw in (product(sources, range(draws)) if count else [("own", 0)])
    ]


@dataclass(frozen=True)
class Assignment:
    """The questions to score in one setting, and each subject's demonstrations."""

    task: Task
    setting: Setting
    shown: dict[str, tuple[Question, ...]]
    population: Task | None = None
    """What `task` is a sample of."""
    shown_by: Literal["subject", "id"] = "subject"

    def shown_before(self, question: Question) -> tuple[Question, ...]:
        return self.shown[getattr(question, self.shown_by)]


def assign(
    task: Task, settings: Sequence[Setting], limit: int | None, seed: int, lender: Callable[[], Task]
) -> list[Assignment]:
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
            Assignment(scored, setting, demonstrations(source, setting.shots, setting.draw, seed), whole)
        )
    return assignments
