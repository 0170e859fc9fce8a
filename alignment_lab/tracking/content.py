"""What a wandb run holds: its name and config, its points, and the files attached to it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alignment_lab.hashing import digest, digest_files

TRAIN = "train"
"""The series of the trainer's own metrics."""
# The report ends with every command that was run. One more of them is no reason to upload it again.
_COMMANDS = re.compile(r'<h2 id="record">.*', re.DOTALL)


@dataclass(frozen=True)
class RunSpec:
    """Describes one wandb run. Its name, such as "sft-format seed 0", is unique within the study."""

    name: str
    job_type: str
    config: Mapping[str, Any]


@dataclass(frozen=True)
class Point:
    """The metrics of one series at one training step."""

    series: str
    step: int
    values: Mapping[str, float]

    def metrics(self) -> dict[str, float]:
        """Return the values under their names in wandb, such as "train/loss"."""
        return {f"{self.series}/{name}": value for name, value in self.values.items()}


@dataclass(frozen=True)
class Attachments:
    """The files and tables that go to wandb beside a run's points."""

    adapter: Path | None = None
    adapter_metadata: Mapping[str, Any] = field(default_factory=dict)
    tables: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    images: Sequence[Path] = ()
    report_html: str | None = None

    def adapter_files(self) -> list[Path]:
        return sorted(self.adapter.resolve().glob("adapter_*")) if self.adapter else []

    def __bool__(self) -> bool:
        return bool(self.adapter or any(self.tables.values()) or self.images or self.report_html)


@dataclass(frozen=True)
class RunContent:
    """Everything that one wandb run should hold."""

    spec: RunSpec
    points: Sequence[Point]
    attachments: Attachments

    def last_values(self) -> dict[str, float]:
        """Return each metric's value at its highest step, whatever the order of the points."""
        values: dict[str, float] = {}
        for point in sorted(self.points, key=lambda point: point.step):
            values |= {"step": point.step, **point.metrics()}
        return values

    def digest(self) -> str:
        """Hash the content, so that a run which has not changed need not be started again."""
        attached = self.attachments
        return digest(
            dict(self.spec.config),
            [[point.step, point.metrics()] for point in self.points],
            digest_files([*attached.adapter_files(), *attached.images]),
            dict(attached.adapter_metadata),
            {name: [dict(row) for row in rows] for name, rows in attached.tables.items()},
            _COMMANDS.sub("", attached.report_html or ""),
        )
