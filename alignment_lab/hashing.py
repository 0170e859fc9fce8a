"""Short fingerprints that decide whether stored work may be reused."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash


def digest(*values: Any) -> str:
    """Of bytes, and of anything that JSON can hold."""
    state = xxhash.xxh3_64()
    for value in values:
        data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
        state.update(len(data).to_bytes(8, "big") + data)
    return state.hexdigest()


def digest_files(paths: Iterable[Path]) -> str:
    """Of the files' names and contents, so that a folder may move but not change."""
    parts = []
    for path in sorted(paths):
        with path.open("rb") as file:
            parts.append([path.name, hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()])
    return digest(parts)
