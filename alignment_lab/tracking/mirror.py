"""One wandb run, kept equal to a journal of its points however often a study stops and starts."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alignment_lab.hashing import digest
from alignment_lab.progress import say
from alignment_lab.storage import write_text
from alignment_lab.tracking.client import Destination

Point = dict[str, Any]


@dataclass
class Mirror:
    """Online, a point's place in the journal is its wandb step, so the server says which it still lacks.
    An offline run cannot be reopened, so it is written whole on closing, in place of its earlier copy.

    After a failure nothing more is sent, and nothing is raised.
    """

    destination: Destination
    folder: Path
    run_id: str
    name: str
    job_type: str
    config: Mapping[str, Any]
    failed: bool = False
    _points: list[Point] = field(default_factory=list)
    _latest: dict[str, Point] = field(default_factory=dict)
    _client: Any = None
    _sent: int = 0

    def __post_init__(self) -> None:
        self._online = self.destination.mode == "online"
        self._journal = self.folder / f"{self.run_id}-{self.destination.mode}.jsonl"
        with self.tolerant():
            text = self._journal.read_text() if self._journal.is_file() else ""
            whole = text[: text.rfind("\n") + 1]  # a kill may have cut the last line short
            if whole != text or not text:
                write_text(self._journal, whole)
            for key, point in map(json.loads, whole.splitlines()):
                self._points.append(point)
                self._latest[key] = point

    def log(self, key: str, point: Point, revisable: bool = True) -> None:
        """A changed point replaces its earlier value offline. Online it is added, if `revisable`."""
        known = self._latest.get(key)
        if self.failed or known == point or (known and self._online and not revisable):
            return
        with self.tolerant():
            with self._journal.open("a") as journal:
                journal.write(json.dumps([key, point]) + "\n")
            self._points.append(point)
            self._latest[key] = point
            if self._online:
                self._send(self._points)

    def close(self, extras: Any = None, attach: Callable[[Any], None] = lambda client: None) -> None:
        """`attach` adds files to the run. It is called only if the run or `extras` have changed."""
        with self.tolerant():
            if not self.failed and (self._points or extras):
                self._complete(extras, attach)
        if self._client:
            with suppress(Exception):
                self._client.finish(exit_code=1)

    @contextmanager
    def tolerant(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failed:
                say(f"wandb failed for {self.name} ({error}). 'alignment-lab track' logs what is missing.")
            self.failed = True

    def _complete(self, extras: Any, attach: Callable[[Any], None]) -> None:
        where, receipt = self.destination, self._journal.with_suffix(".sent")
        state = digest(self._points, self.config, extras, where.project, where.entity, where.group)
        present = self._online or where.offline_copies(self.run_id)
        if present and not self._client and receipt.is_file() and receipt.read_text() == state:
            return
        receipt.unlink(missing_ok=True)
        for earlier in [] if self._online else where.offline_copies(self.run_id):
            shutil.rmtree(earlier)
        self._send(self._points if self._online else list(self._latest.values()))
        last = sorted(self._latest.values(), key=lambda point: point["step"])
        self._client.summary.update({key: value for point in last for key, value in point.items()})
        attach(self._client)
        client, self._client = self._client, None
        client.finish()
        write_text(receipt, state)

    def _send(self, points: list[Point]) -> None:
        if not self._client:
            self._client = self.destination.start(self.run_id, self.name, self.job_type, self.config)
            self._sent = self._client.step if self._online else 0
        for place in range(self._sent, len(points)):
            self._client.log(dict(points[place]), step=place, commit=True)
        self._sent = max(self._sent, len(points))
