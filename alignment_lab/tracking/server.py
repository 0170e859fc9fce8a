"""Asking the wandb server what it already holds, with a time limit on every question."""

import os
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from alignment_lab.errors import LabError

Row = dict[str, Any]


class LoginError(LabError):
    """There is no key, or the server refuses it."""


def connect() -> Any:
    """Check the user's key without ever prompting for one, and return a `wandb.Api`."""
    import wandb
    from wandb.sdk.lib import wbauth

    # wandb.login() will not do: it returns False, key or no key, if WANDB_MODE is offline or a run is open.
    try:
        host = wandb.setup().settings.base_url
        credentials = wbauth.authenticate_session(host=host, source="alignment-lab", prompt=False)
    except (wandb.Error, ValueError) as error:
        raise _refused(error) from error
    if not credentials:
        raise LoginError(
            "wandb is to run online, but has no key. Run 'wandb login', or set wandb.mode=offline."
        )
    try:
        return wandb.Api(timeout=_timeout())
    except wandb.errors.AuthenticationError as error:
        # wandb raises this for a server that is down as well, which is no reason to stop a study.
        response = getattr(error.__cause__, "response", None)
        if response and response.http_status in (401, 403):
            raise _refused(error) from error
        raise ConnectionError(f"no answer from {host} within {_timeout()} s") from error


def find_run(api: Any, path: str) -> Any | None:
    """Fetch the run at "entity/project/id", or return None if the server has no such run."""
    import wandb
    from wandb.apis.public.runs import RunNotFoundError

    api.flush()  # or it answers from its cache
    try:
        return api.run(path)
    except wandb.errors.CommError as error:
        if isinstance(error.exc, RunNotFoundError):
            return None
        raise


def read_history(stored: Any) -> list[Row]:
    """Read every row that was logged to a run which `find_run` returned."""
    # scan_history() has no time limit, so it runs in a thread that can be left behind.
    queue: SimpleQueue[Row | Exception | None] = SimpleQueue()

    def scan() -> None:
        try:
            for row in stored.scan_history(use_cache=False):
                queue.put(row)
            queue.put(None)
        except Exception as error:
            queue.put(error)

    Thread(target=scan, daemon=True).start()
    rows = []
    try:
        while (row := queue.get(timeout=_timeout())) is not None:
            if isinstance(row, Exception):
                raise row
            rows.append(row)
    except Empty:
        raise TimeoutError(f"the server did not send the run's history within {_timeout()} s") from None
    if len(rows) < (stored.historyLineCount or 0):  # Going on would send the rest a second time.
        raise LabError("the server has not yet stored all the points that it was sent")
    return rows


def _timeout() -> int:
    return int(os.environ.get("WANDB_HTTP_TIMEOUT") or 20)


def _refused(error: Exception) -> LoginError:
    return LoginError(
        f"wandb cannot log in ({error}). Check the WANDB_ variables, run 'wandb login --relogin', "
        "or set wandb.mode=offline."
    )
