"""What a dry run found, and its text."""

from dataclasses import dataclass, field
from pathlib import Path
from textwrap import fill


@dataclass(frozen=True)
class PlannedJob:
    """Tokens are distinct ones, and steps are the most that the job may take."""

    name: str
    questions: int
    scored_tokens: int
    disk_bytes: int
    steps: int = 0
    trained_tokens: int = 0
    checkpoints: int = 0
    trained_already: bool = False


@dataclass
class Forecast:
    out: Path
    jobs: list[PlannedJob] = field(default_factory=list)
    memory_bytes: dict[str, float] = field(default_factory=dict)
    """The estimated peak for each model."""
    problems: list[str] = field(default_factory=list)

    @property
    def disk_bytes(self) -> int:
        return sum(job.disk_bytes for job in self.jobs)

    def text(self) -> str:
        counts = [(j.steps, j.checkpoints, j.trained_tokens, j.questions, j.scored_tokens) for j in self.jobs]
        names = [job.name + (" (trained)" if job.trained_already else "") for job in self.jobs]
        totals = [sum(column) for column in zip(*counts, strict=True)]
        width = max(map(len, ["total", *names]))
        lines = [f"{'':{width}}{'':>11}{'check-':>11}{'tokens':>11}{'':>11}{'tokens':>11}"]
        lines.append(f"{'':{width}}{'steps':>11}{'points':>11}{'trained':>11}{'questions':>11}{'scored':>11}")
        for name, figures in zip([*names, "total"], [*counts, totals], strict=True):
            lines.append(f"{name:{width}}" + "".join(f" {figure:>10,}" for figure in figures))
        lines = [*lines, ""] if self.jobs else []
        lines += [
            f"Estimated memory: {size / 1e9:.1f} GB for {name}" for name, size in self.memory_bytes.items()
        ]
        if self.jobs:
            lines += [
                f"Estimated disk: {self.disk_bytes / 1e9:.2f} GB in {self.out}, besides the models",
                "",
            ]
        lines += [
            fill(problem, 80, initial_indent="Would fail: ", subsequent_indent="  ")
            for problem in self.problems
        ]
        return "\n".join(lines if self.problems else [*lines, "Nothing found that would fail."])
