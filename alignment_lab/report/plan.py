"""What a dry run found, and its text."""

from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from alignment_lab.report.markup import Table, paragraphs, wrapped

_HEADINGS = {
    "steps": "steps",
    "checkpoints": "checkpoints",
    "trained_tokens": "tokens trained",
    "questions": "questions",
    "scored_tokens": "tokens scored",
}


@dataclass(frozen=True)
class PlannedJob:
    """One model to train and score. A shared prefix counts once, and `steps` is the most it may take."""

    name: str
    questions: int
    scored_tokens: int
    disk_bytes: int
    steps: int = 0
    trained_tokens: int = 0
    checkpoints: int = 0
    trained_already: bool = False


@dataclass
class Plan:
    """What a study would do, what it would need, and what would stop it."""

    out: Path
    jobs: list[PlannedJob] = field(default_factory=list)
    memory_bytes: dict[str, float] = field(default_factory=dict)
    """The estimated peak for each model."""
    problems: list[str] = field(default_factory=list)

    @property
    def disk_bytes(self) -> int:
        return sum(job.disk_bytes for job in self.jobs)

    def text(self) -> str:
        needs = [
            f"Estimated memory: {size / 1e9:.1f} GB for {name}" for name, size in self.memory_bytes.items()
        ]
        if self.jobs:
            needs.append(f"Estimated disk: {self.disk_bytes / 1e9:.2f} GB in {self.out}, besides the models")
        problems = "\n".join(wrapped(problem, "Would fail: ", "  ") for problem in self.problems)
        table = self._table().text() if self.jobs else ""
        return paragraphs([table, "\n".join(needs), problems or "Nothing found that would fail."])

    def _table(self) -> Table:
        names = [job.name + (" (trained)" if job.trained_already else "") for job in self.jobs]
        counts = pd.DataFrame(self.jobs, index=names)[list(_HEADINGS)].rename(columns=_HEADINGS)
        return Table("", pd.concat([counts, counts.sum().to_frame("total").T]).map("{:,}".format))
