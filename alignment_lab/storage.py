"""Writing so that a reader finds the whole of a file or folder or nothing, and so that writers take turns."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from alignment_lab.errors import LabError

_DRAFT = ".draft-"
_LONGEST_LINE = 2**24


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write a file or folder at. It becomes `path` once the block has ended."""
    draft = path.with_name(f"{_DRAFT}{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        with _writing(path):
            yield draft
            for file in draft.iterdir() if draft.is_dir() else [draft]:
                with file.open("r+b") as opened:
                    os.fsync(opened)
            if draft.is_dir() and path.is_dir():
                shutil.rmtree(path)
            draft.replace(path)
    finally:
        remove(draft)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def remove_drafts(folder: Path) -> None:
    """What a killed process left. Only for a folder in which nobody else is writing."""
    for draft in folder.glob(f"{_DRAFT}*"):
        remove(draft)


@contextmanager
def locked(path: Path, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Hold the lock at `path`. The system frees it when a process dies, however it dies."""
    lock = FileLock(path)
    with _writing(path):
        try:
            lock.acquire(timeout=0)
        except Timeout:
            on_wait()
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise LabError(f"{path}: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise LabError(f"{path} is damaged: it is not JSON ({error}). Restore it from a copy.") from error


@contextmanager
def stored_json(path: Path, newest_format: int | None = None) -> Iterator[Any]:
    """Yield the content of one of our JSON files. If the block cannot make sense of it, it is damaged."""
    content = read_json(path)
    with damaged_if_failing(path):
        if newest_format and content.get("format_version", 1) > newest_format:
            raise LabError(f"{path} was written by a later alignment-lab. Upgrade to open it.")
        yield content


@contextmanager
def damaged_if_failing(path: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:160]
        raise LabError(
            f"{path} is damaged, or alignment-lab did not write it ({cause}). "
            "Restore it from a copy, or use another run directory."
        ) from error


def require_ours(path: Path, first_line: bytes, what: str) -> Path:
    """Check that writing at `path` loses nothing: the file is new, empty, or begins as our own do.

    `first_line` is a regular expression.
    """
    if path.is_file():
        with path.open("rb") as file:
            start = file.readline(_LONGEST_LINE)
        if not start or re.fullmatch(first_line, start.rstrip(b"\r\n")):
            return path
    if path.exists():
        raise LabError(f"{path} exists, and holds something other than {what}. Move it, or name a new file.")
    return path


def move(source: Path, destination: Path) -> None:
    """Move a file, if it is there."""
    if source.is_file():
        with _writing(destination):
            source.replace(destination)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise LabError(
            f"Cannot write {path}: {error.strerror or error}. Mend that, and run the same command to go on."
        ) from error
