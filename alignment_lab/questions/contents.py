"""The bytes and the text of a question file, and the limits on its size."""

import gzip
import re
import zlib
from pathlib import Path

import webencodings

from alignment_lab.errors import LabError

MAX_BYTES = 512 * 2**20
MAX_ROWS = 2**20


def read_bytes(path: Path) -> bytes:
    """Read a file, and unpack it if it is gzipped."""
    try:
        check_bytes(path, path.stat().st_size)
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise LabError(f"{path} cannot be read: {cause}. Check the path and the file.") from error
    check_bytes(path, len(content))
    return content


def read_text(path: Path, encoding: str | None = None) -> str:
    """Decode a file as its byte-order mark says, or else as `encoding`, which is UTF-8 by default."""
    try:
        return webencodings.decode(read_bytes(path), encoding or "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, errors="replace")
        line = len(re.findall(r"\r\n?|\n", before)) + 1
        raise LabError(
            f"{path}, line {line}: the byte 0x{error.object[error.start]:02X} is not valid "
            f"{encoding or error.encoding}. Save the file as UTF-8, or name its encoding: Excel's plain CSV "
            "needs --encoding windows-1252 in Western European languages."
        ) from error


def check_encoding(encoding: str | None) -> None:
    """Refuse a name that is not one of the encodings that web browsers know."""
    if encoding is not None and not (encoding.isascii() and webencodings.lookup(encoding)):
        raise LabError(
            f"{encoding!r} is not a known encoding. Give a name such as utf-8, utf-16le, windows-1252, "
            "windows-1250, latin1, macintosh, shift_jis or gbk."
        )


def check_bytes(source: Path | str, size: int) -> None:
    if size > MAX_BYTES:
        raise LabError(
            f"{source} holds more than the limit of {MAX_BYTES // 2**20} MiB. Split it or sample it."
        )


def check_rows(source: Path | str, count: int) -> None:
    if count > MAX_ROWS:
        raise LabError(f"{source} holds more than the limit of {MAX_ROWS:,} rows. Split it or sample it.")
