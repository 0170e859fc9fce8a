"""Sending runs to a wandb server. The server itself says which points it has, so none is sent twice."""

import io
import math
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

from alignment_lab.errors import LabError
from alignment_lab.hashing import digest
from alignment_lab.storage import write_text
from alignment_lab.tracking.client import Destination, start_run
from alignment_lab.tracking.content import TRAIN, Point, RunContent, RunSpec
from alignment_lab.tracking.server import Row, connect, find_run, read_history
from alignment_lab.tracking.uploads import upload

_DIGEST = "_content_digest"
"""The key, in a run's summary, of the digest of all that the run was last given."""
_UPLOAD_FAILED = "Fatal error while uploading"
_UPLOAD_WARNING = re.compile(f"{_UPLOAD_FAILED}|Timed out finishing run|retrying request")


class OpenRun:
    """A run that has been started, with the value that it holds for each metric and step."""

    def __init__(self, client: Any, history: Iterable[Row]) -> None:
        self.client = client
        self._held = {
            (key, row.get("step")): value
            for row in history
            for key, value in row.items()
            if value is not None
        }

    def send(self, point: Point) -> None:
        """Log those of the point's values that are new or have changed."""
        missing = {key: value for key, value in point.metrics().items() if self._lacks(point, key, value)}
        if missing:
            self.client.log({"step": point.step, **missing})
            self._held |= {(key, point.step): value for key, value in missing.items()}

    def _lacks(self, point: Point, key: str, value: float) -> bool:
        if (key, point.step) not in self._held:
            return True
        if point.series == TRAIN:  # A step that is repeated after a crash may differ in its last digits.
            return False
        held = float(self._held[key, point.step])  # NaN comes back as text
        return not (math.isclose(held, value, rel_tol=1e-6) or (math.isnan(held) and math.isnan(value)))


# A run stays open from its first training step until its scores are in, which saves starting it twice.
# wandb lets a process open an id only once, so a command that is run again in a notebook must find it here.
_open_runs: dict[Path, OpenRun] = {}


class OnlineRuns:
    """A study's runs on the server. Creating this checks the user's key."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._api = connect()

    def send(self, spec: RunSpec, point: Point) -> None:
        """Send one point, and leave the run open."""
        run = _open_runs.get(self._id_file(spec)) or self._open(spec, *self._find(spec))
        run.send(point)

    def complete(self, content: RunContent) -> None:
        """Send whatever the run lacks, and finish it."""
        spec = content.spec
        wanted = digest(content.digest(), self._destination.group)
        run = _open_runs.get(self._id_file(spec))
        if not run:
            number, stored = self._find(spec)
            if _is_complete(stored, wanted):
                return
            run = self._open(spec, number, stored)
        with _upload_warnings_as_error():
            run.client.config.update(dict(spec.config), allow_val_change=True)
            for point in content.points:
                run.send(point)
            upload(run.client, content.attachments)
            run.client.summary.update({**content.last_values(), _DIGEST: wanted})
            del _open_runs[self._id_file(spec)]
            run.client.finish()

    def abandon(self, spec: RunSpec) -> None:
        """Finish the run as failed, if it is open."""
        if run := _open_runs.pop(self._id_file(spec), None):
            with _upload_warnings_as_error():
                run.client.finish(exit_code=1)

    def _find(self, spec: RunSpec) -> tuple[int, Any | None]:
        """Return the number of the run's present id, and the run that the server has under that id."""
        number = 1
        with suppress(FileNotFoundError, ValueError):
            number = int(self._id_file(spec).read_text())
            if stored := self._fetch(spec, number):
                return number, stored
            number += 1  # It was created and is gone, so it was deleted.
        return number, self._fetch(spec, number)

    def _open(self, spec: RunSpec, number: int, stored: Any | None) -> OpenRun:
        """Start or resume the run, under the next id if the server says that this one was deleted."""
        import wandb

        history = read_history(stored) if stored else []
        run_id = self._run_id(spec, number)
        try:
            with _upload_warnings_as_error():
                client = start_run(self._destination, spec, run_id, online=True)
                run = _open_runs[self._id_file(spec)] = OpenRun(client, history)
        except wandb.errors.CommError as error:
            # Without this, the id would be "in use" for the rest of the process.
            wandb.setup().assert_service().inform_finish(run_id)
            if "previously created and deleted" not in str(error):
                raise
            return self._open(spec, number + 1, self._fetch(spec, number + 1))
        write_text(self._id_file(spec), str(number))
        return run

    def _fetch(self, spec: RunSpec, number: int) -> Any | None:
        return find_run(self._api, f"{self._project_path()}/{self._run_id(spec, number)}")

    def _run_id(self, spec: RunSpec, number: int) -> str:
        """Return ID for the first id, and then ID-2, ID-3 and so on, as wandb refuses a deleted run's id."""
        return self._destination.run_id(spec) + (f"-{number}" if number > 1 else "")

    def _id_file(self, spec: RunSpec) -> Path:
        """Return the file that holds the number of the id under which the run was last started."""
        project = digest(self._api.settings["base_url"], self._project_path())[:8]
        return self._destination.state_file(f"{self._destination.run_id(spec)}.online-{project}").resolve()

    def _project_path(self) -> str:
        entity = self._destination.entity or self._api.settings["entity"] or self._api.default_entity
        return f"{entity}/{self._destination.project}"


@contextmanager
def _upload_warnings_as_error() -> Iterator[None]:
    """Hide wandb's warnings about uploads, and raise an error if they say that one failed.

    When the server refuses data with a status such as 400, a warning is the only sign that wandb gives.
    That warning advises `wandb sync`, but the remedy here is `track`.
    """
    printed = io.StringIO()
    try:
        with redirect_stderr(printed):
            yield
    finally:
        lines = printed.getvalue().splitlines(keepends=True)
        sys.stderr.writelines(line for line in lines if not _UPLOAD_WARNING.search(line))
    if _UPLOAD_FAILED in printed.getvalue():
        raise LabError("the server refused some of the run's data")


def _is_complete(stored: Any | None, wanted: str) -> bool:
    """Tell whether the server's run was given this very content, and finished uploading it."""
    return stored is not None and stored.state == "finished" and stored.summary_metrics.get(_DIGEST) == wanted
