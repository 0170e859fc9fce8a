"""Writing so that a reader finds the whole of a file or folder, or nothing."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alignment_lab.errors import LabError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write a file or folder at. It becomes `path` once the block has ended."""
    draft = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        if draft.is_dir() and path.is_dir():
            shutil.rmtree(path)
        draft.replace(path)
    except OSError as error:
        raise LabError(f"Cannot write {path}: {error.strerror or error}. Mend that and run again.") from error
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        elif draft.exists():
            draft.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise LabError(f"{path} is damaged ({error}). Restore it, or use another --out.") from error
