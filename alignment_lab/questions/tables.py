"""CSV, TSV, xlsx, JSON, JSON Lines and Parquet files as rows of named cells."""

import csv
import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from alignment_lab.errors import LabError
from alignment_lab.questions.cells import Row, excerpt

MAX_BYTES = 512 * 2**20
MAX_ROWS = 2**20
HEADER_WITHIN = 100
SEPARATORS = ",;\t|"
_log = logging.getLogger(__name__)
_KNOWN = re.compile("utf-|windows-1252")
# What Cyrillic, Greek or East Asian text, and letters from a Macintosh or DOS, become in Windows-1252.
_OTHER_SCRIPT = re.compile(
    r"[^\x00-\x7f\xa0]{4}|[a-z][\u201a\u201e\u2020\u2021\u02c6\u0160\u017d\u0178\xb3\xb9][a-z]"
)
_JSON_GAP = re.compile(r"[\s\ufeff]*")

IsHeader = Callable[[Sequence[str]], bool]
Grid = Iterator[tuple[int, list[Any]]]
"""Rows of unnamed cells, each with its number in the file."""


class NoHeader(LabError):
    """No row names the columns. `names` is the row that most resembles a header."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        super().__init__(f"{path}: no row names the columns. Add a header row.")
        self.names = names


def read_rows(path: Path, is_header: IsHeader = any) -> list[Row]:
    """Every row that is not empty. In a table, rows above the first `is_header` row are titles."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _READERS:
        raise LabError(
            f"{path}: '{suffix}' is not a kind of question file. Save it as one of {', '.join(_READERS)}."
        )
    rows = list(islice(_READERS[suffix](path, is_header), MAX_ROWS + 1))
    _check_rows(path, len(rows))
    if not rows:
        raise LabError(f"{path} holds no questions. Add one a row.")
    return rows


def read_bytes(path: Path) -> bytes:
    try:
        _check_bytes(path, path.stat().st_size)
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise LabError(f"{path} cannot be read: {cause}. Check the path and the file.") from error
    _check_bytes(path, len(content))
    return content


def read_text(path: Path) -> str:
    from bs4.dammit import UnicodeDammit

    # A fixed order, because statistical detectors misread short files, even valid UTF-8.
    decoded = UnicodeDammit(read_bytes(path) or b"\n", user_encodings=["utf-8", "windows-1252"])
    text, encoding = decoded.unicode_markup, decoded.original_encoding or ""
    if text is None or "\0" in text or decoded.contains_replacement_characters or not _KNOWN.match(encoding):
        raise LabError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if encoding == "windows-1252":
        if foreign := _OTHER_SCRIPT.search(text):
            line = text.count("\n", 0, foreign.start()) + 1
            raise LabError(
                f"{path}, line {line}: the text is in an encoding that cannot be told. Save it as UTF-8."
            )
        _log.warning(
            "%s is not UTF-8 and is read as Windows-1252. If it is not in a Western European language, "
            "or was saved in a Macintosh or DOS format, its letters are wrong: save it as UTF-8.",
            path,
        )
    return text


def _check_bytes(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise LabError(
            f"{path} holds more than the limit of {MAX_BYTES // 2**20} MiB. Split it or sample it."
        )


def _check_rows(path: Path, count: int) -> None:
    if count > MAX_ROWS:
        raise LabError(f"{path} holds more than the limit of {MAX_ROWS:,} rows. Split it or sample it.")


def csv_grid(path: Path, text: str, separator: str = ",", *, strict: bool = True) -> Grid:
    """Rows are numbered as a spreadsheet numbers them: a quoted line break starts no new row."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    lines = io.StringIO(text, newline="")
    number = 0
    try:
        for number, cells in enumerate(
            csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), 1
        ):
            yield number, cells
    except csv.Error as error:
        raise LabError(
            f"{path}, row {number + 1}: a quotation mark is not closed at the end of its cell. "
            'Put the whole cell in quotation marks and double those inside it: """Emma"" is by whom?"'
        ) from error


def _delimited(path: Path, is_header: IsHeader) -> Iterator[Row]:
    text = read_text(path)
    tops = {mark: _top(csv_grid(path, text[: 2**20], mark, strict=False)) for mark in SEPARATORS}
    for mark, top in tops.items():
        if any(map(is_header, top)):
            grid = _tab_grid(path, text) if mark == "\t" else csv_grid(path, text, mark)
            return _below_header(str(path), grid, is_header)
    raise _no_header(path, tops.values())


def _tab_grid(path: Path, text: str) -> Grid:
    """Excel quotes the cells of a TSV file; in Google Sheets' TSV, quotation marks are text."""
    try:
        for _ in islice(csv_grid(path, text, "\t"), MAX_ROWS + HEADER_WITHIN):
            pass
    except LabError:
        return enumerate((line.rstrip("\n").split("\t") for line in io.StringIO(text, newline=None)), 1)
    return csv_grid(path, text, "\t")


def _workbook(path: Path, is_header: IsHeader) -> Iterator[Row]:
    from alignment_lab.questions.workbooks import Workbook

    book = Workbook(path, read_bytes(path))
    _check_bytes(path, book.unpacked_bytes)
    tops = {sheet: _top(book.grid(sheet)) for sheet in book.sheets}
    sheets = [sheet for sheet, top in tops.items() if any(map(is_header, top))]
    if not sheets:
        raise _no_header(path, tops.values())
    if len(sheets) > 1:
        raise LabError(
            f"{path}: the sheets {', '.join(map(repr, sheets))} all hold questions. "
            "Move them to one sheet, or hide the sheets that are not to be scored."
        )
    return _below_header(f"{path}, sheet '{sheets[0]}'", book.grid(sheets[0]), is_header, margin=True)


def _names(cells: list[Any]) -> list[str]:
    return [cell.strip() if isinstance(cell, str) else "" for cell in cells]


def _top(grid: Grid) -> list[list[str]]:
    return [_names(cells) for _, cells in islice(grid, HEADER_WITHIN)]


def _no_header(path: Path, tops: Iterable[list[list[str]]]) -> NoHeader:
    rows = [[name for name in names if name] for top in tops for names in top[:5]]
    return NoHeader(path, max(rows, key=len, default=[]))


def _filled(cells: Iterable[Any]) -> bool:
    return any(cell.strip() if isinstance(cell, str) else cell is not None for cell in cells)


def _below_header(source: str, grid: Grid, is_header: IsHeader, margin: bool = False) -> Iterator[Row]:
    """Cells beyond the header are notes in a sheet's `margin`; in text they show a stray separator."""
    header = next(cells for _, cells in grid if is_header(_names(cells)))
    names = _distinct(_names(header) + ([""] if margin else []))
    for number, cells in grid:
        if not _filled(cells) or cells == header:
            continue
        place = f"{source}, row {number}"
        if not margin and _filled(cells[len(names) :]):
            raise LabError(
                f"{place} has more cells than the header has names. Put text that holds the separator "
                "in quotation marks, or give the last column a name."
            )
        yield Row(place, dict(zip(names, cells + [""] * (len(names) - len(cells)), strict=False)))


def _distinct(names: Iterable[str]) -> list[str]:
    """Repeated names padded with spaces, so that each keeps its cell and a clash can be reported."""
    seen: dict[str, int] = {}
    distinct = []
    for name in names:
        seen[name] = seen.get(name, -1) + 1
        distinct.append(name + " " * seen[name])
    return distinct


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        return dict(zip(_distinct(key for key, _ in pairs), (value for _, value in pairs), strict=True))
    return content


def _json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level value and its line. Numbers keep their spelling: 1.50 stays '1.50'."""
    text = read_text(path)
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, strict=False, object_pairs_hook=_json_object)
    line, start, end = 1, 0, 0
    while (gap := _JSON_GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = f", in the value that starts on line {line}" if error.lineno != line else ""
            raise LabError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}){begun}. "
                "Correct it there."
            ) from error
        except RecursionError as error:
            raise LabError(f"{path}, line {line}: nested too deeply. Write one object a question.") from error
        yield line, value


def _json_items(value: Any, is_header: IsHeader) -> list[Any] | None:
    """The questions of a value that holds many: a list, a wrapped list, or pandas' default layout."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        return None
    columns = list(value.values())
    if is_header(list(value)):
        if all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
            return [{name: column[key] for name, column in value.items()} for key in columns[0]]
        return None
    lists = [
        items
        for items in columns
        if isinstance(items, list) and any(isinstance(item, dict) and is_header(list(item)) for item in items)
    ]
    return lists[0] if len(lists) == 1 else None


def _json(path: Path, is_header: IsHeader) -> Iterator[Row]:
    for line, value in _json_values(path):
        items = _json_items(value, is_header)
        for number, item in enumerate([value] if items is None else items, 1):
            place = f"{path}, line {line}" if items is None else f"{path}, item {number}"
            if not isinstance(item, dict):
                raise LabError(f"{place}: {excerpt(item)} is not an object. Write one object a question.")
            if _filled(item.values()):
                yield Row(place, item)


def _parquet(path: Path, is_header: IsHeader) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(read_bytes(path)))
        _check_rows(path, file.metadata.num_rows)
        size = number = 0
        for batch in file.iter_batches(batch_size=256):
            size += batch.nbytes
            _check_bytes(path, size)
            for cells in batch.to_pylist():
                number += 1
                if _filled(cells.values()):
                    yield Row(f"{path}, row {number}", cells)
    except (pa.ArrowException, OSError) as error:
        raise LabError(f"{path} is not a whole Parquet file ({error}). Save or download it again.") from error


_READERS: dict[str, Callable[[Path, IsHeader], Iterator[Row]]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".tab": _delimited,
    ".txt": _delimited,
    ".xlsx": _workbook,
    ".xlsm": _workbook,
    ".json": _json,
    ".jsonl": _json,
    ".ndjson": _json,
    ".parquet": _parquet,
}
