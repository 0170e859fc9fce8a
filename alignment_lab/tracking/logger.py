"""The wandb logger, which copies a run directory to wandb and never lets wandb stop a study."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from alignment_lab import distributed
from alignment_lab.config.recipe import WandbConfig
from alignment_lab.errors import LabError
from alignment_lab.progress import say
from alignment_lab.tracking.client import Destination
from alignment_lab.tracking.content import TRAIN, Attachments, Point, RunContent, RunSpec
from alignment_lab.tracking.offline import write_offline
from alignment_lab.tracking.online import OnlineRuns
from alignment_lab.tracking.server import LoginError

__all__ = ["TRAIN", "Attachments", "Point", "RunSpec", "WandbLogger"]

_NO_ATTACHMENTS = Attachments()


class WandbLogger:
    """Logs one study as a group of wandb runs.

    Creating it fails at once if the mode is online and there is no valid key. Nothing is raised after that:
    the first failure is printed, and `failures` names the runs that wandb may lack. `study_id` is not called
    until something is logged.
    """

    def __init__(self, config: WandbConfig, folder: Path, study_id: Callable[[], str]) -> None:
        self.mode = _mode(config)
        self.failures: list[str] = []
        self._destination = Destination.of(config, folder, study_id)
        self._online: OnlineRuns | None = None  # also None once the server has failed
        self._warned = False
        if self.mode == "online":
            try:
                self._online = OnlineRuns(self._destination)
            except LoginError:
                raise
            except Exception as error:
                self._warn("wandb failed", error)

    @contextmanager
    def live(self, spec: RunSpec) -> Iterator[Callable[[Point], None]]:
        """Yield a function that sends a training step at once, if the mode is online.

        A step that the run already holds is skipped. The run stays open until `replay` finishes it.
        """

        def send(point: Point) -> None:
            if self.mode == "online" and spec.name not in self.failures:
                self._try_online(spec, lambda online: online.send(spec, point))

        try:
            yield send
        except BaseException:
            if self._online:
                self._try_online(spec, lambda online: online.abandon(spec))
            raise

    def replay(
        self, spec: RunSpec, points: Sequence[Point], attachments: Attachments = _NO_ATTACHMENTS
    ) -> None:
        """Bring a wandb run up to date. `points` and `attachments` are all that it should hold."""
        if not (points or attachments):
            return
        if spec.name in self.failures:
            self.failures.remove(spec.name)
        content = RunContent(spec, points, attachments)
        if self.mode == "online":
            self._try_online(spec, lambda online: online.complete(content))
        elif self.mode == "offline":
            try:
                write_offline(self._destination, content)
            except Exception as error:
                self._record_failure(spec, error)

    def sync_hint(self) -> str | None:
        """Return the sentence that says how to upload the runs, if they were written offline."""
        if self.mode != "offline":
            return None
        folder = shlex.quote(str(self._destination.root / "wandb"))
        runs = f"{folder}/offline-run-*-{self._destination.study_id()}-*"
        return f"wandb ran offline. To upload: wandb sync {runs}"

    def _try_online(self, spec: RunSpec, action: Callable[[OnlineRuns], None]) -> None:
        """Run `action`, and stop using the server if it fails, so that a study waits for it only once."""
        online = self._online
        if not online:
            self.failures.append(spec.name)
            return
        try:
            action(online)
        except Exception as error:
            if not isinstance(error, LabError):  # Our own errors concern one run, and cost no wait.
                self._online = None
            self._record_failure(spec, error)
            with suppress(Exception):
                online.abandon(spec)

    def _record_failure(self, spec: RunSpec, error: Exception) -> None:
        if spec.name not in self.failures:
            self.failures.append(spec.name)
        self._warn(f"wandb failed for {spec.name}", error)

    def _warn(self, what: str, error: Exception) -> None:
        if not self._warned:
            cause = " ".join(str(error).partition("\nConsider increasing")[0].split()).rstrip(".")
            cause = cause or type(error).__name__
            say(f"{what} ({cause}). No result is lost: 'alignment-lab track' logs what is missing.")
        self._warned = True


def _mode(config: WandbConfig) -> str:
    mode = config.mode or os.environ.get("WANDB_MODE") or "offline"
    if mode not in ("offline", "online", "disabled"):
        raise LabError(f"WANDB_MODE is '{mode}'. Set it to offline, online or disabled.")
    return mode if distributed.is_main() else "disabled"
