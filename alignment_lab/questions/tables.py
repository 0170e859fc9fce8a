"""Read CSV, TSV, xlsx and JSON files as rows of named cells, and pick the reader for a path."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from alignment_lab.errors import LabError
from alignment_lab.questions import contents
from alignment_lab.questions.cells import Row, any_filled, distinct_names, excerpt
from alignment_lab.questions.contents import check_bytes, check_rows, read_bytes, read_text

HEADER_WITHIN = 100
SEPARATORS = ",;\t|"
MMLU_HEADER = ["question", "A", "B", "C", "D", "answer"]
_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOKS = (".xlsx", ".xlsm")
_JSON = (".json", ".jsonl", ".ndjson")
_JSON_GAP = re.compile(r"[\s\ufeff]*")

IsHeader = Callable[[Sequence[str]], bool]
Grid = Iterator[tuple[int, list[Any]]]
"""Rows of unnamed cells, each with its number in the file."""


class NoHeader(LabError):
    """No row names the columns. `names` is the row that most resembles a header."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        super().__init__(f"{path}: no row names the columns. Add a header row.")
        self.names = names


def read_rows(path: Path, is_header: IsHeader = any, encoding: str | None = None) -> list[Row]:
    """Read every row that is not empty. In a table, rows above the first `is_header` row are titles."""
    rows = list(islice(_rows(path, is_header, encoding), contents.MAX_ROWS + 1))
    check_rows(path, len(rows))
    if not rows:
        raise LabError(f"{path} holds no questions. Add one a row.")
    return rows


def _rows(path: Path, is_header: IsHeader, encoding: str | None) -> Iterator[Row]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir() or suffix == ".parquet":
        from alignment_lab.questions import arrow

        return arrow.saved_dataset_rows(path) if path.is_dir() else arrow.parquet_rows(path)
    if suffix in _DELIMITED:
        return _delimited(path, read_text(path, encoding), is_header)
    if suffix in _JSON:
        return _json(path, read_text(path, encoding), is_header)
    if suffix in _WORKBOOKS:
        return _workbook(path, is_header)
    known = ", ".join([*_DELIMITED, *_WORKBOOKS, *_JSON, ".parquet"])
    raise LabError(f"{path}: '{suffix}' is not a kind of question file. Save it as one of {known}.")


def csv_grid(path: Path, text: str, separator: str = ",", *, strict: bool = True) -> Grid:
    """Split text into rows, numbered as in a spreadsheet: a quoted line break starts no new row."""
    csv.field_size_limit(max(csv.field_size_limit(), contents.MAX_BYTES))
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


def _delimited(path: Path, text: str, is_header: IsHeader) -> Iterator[Row]:
    if "\0" in text:
        raise LabError(
            f"{path} holds NUL characters, so it is not text in this encoding. Save it as UTF-8, "
            "or give --encoding utf-16le if it is UTF-16."
        )
    tops = {mark: _top(csv_grid(path, text[: 2**20], mark, strict=False)) for mark in SEPARATORS}
    for mark, top in tops.items():
        headerless = _is_mmlu_layout(top, is_header)
        if headerless or any(map(is_header, top)):
            grid = _tab_grid(path, text) if mark == "\t" else csv_grid(path, text, mark)
            if headerless:
                return _below_header(str(path), chain([(0, MMLU_HEADER)], grid), any)
            return _below_header(str(path), grid, is_header)
    raise _no_header(path, tops.values())


def _is_mmlu_layout(top: list[list[str]], is_header: IsHeader) -> bool:
    """Whether there is no header, and each row is a question, four options and a letter."""
    rows = [cells for cells in top if any(cells)]
    if not rows or is_header(rows[0]):
        return False
    if not all(cells[5:6] in (["A"], ["B"], ["C"], ["D"]) and not any(cells[6:]) for cells in rows):
        return False
    # An id or a subject, a question and three options also make six cells. Those need a header.
    starts_with_sentence = any(" " in cells[0] or not cells[0].isascii() or "?" in cells[0] for cells in rows)
    first, second = (sum(cells[column].endswith("?") for cells in rows) for column in (0, 1))
    return starts_with_sentence and second <= max(first, len(rows) // 4)


def _tab_grid(path: Path, text: str) -> Grid:
    """Split a TSV file. Excel quotes its cells, but in Google Sheets' TSV quotation marks are text."""
    try:
        for _ in islice(csv_grid(path, text, "\t"), contents.MAX_ROWS + HEADER_WITHIN):
            pass
    except LabError:
        return enumerate((line.rstrip("\n").split("\t") for line in io.StringIO(text, newline=None)), 1)
    return csv_grid(path, text, "\t")


def _workbook(path: Path, is_header: IsHeader) -> Iterator[Row]:
    from alignment_lab.questions.workbooks import Workbook

    book = Workbook(path, read_bytes(path))
    check_bytes(path, book.unpacked_bytes)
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


def _below_header(source: str, grid: Grid, is_header: IsHeader, margin: bool = False) -> Iterator[Row]:
    """Name the cells of each row below the header.

    Cells to the right of the header are refused, as they point to a stray separator. In a workbook
    they are only notes, which `margin` allows.
    """
    header = next(cells for _, cells in grid if is_header(_names(cells)))
    names = distinct_names(_names(header) + ([""] if margin else []))
    for number, cells in grid:
        if not any_filled(cells) or cells == header:
            continue
        place = f"{source}, row {number}"
        if not margin and any_filled(cells[len(names) :]):
            raise LabError(
                f"{place} has more cells than the header has names. Put text that holds the separator "
                "in quotation marks, or give the last column a name."
            )
        yield Row(place, dict(zip(names, cells + [""] * (len(names) - len(cells)), strict=False)))


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        return dict(zip(distinct_names(key for key, _ in pairs), (value for _, value in pairs), strict=True))
    return content


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Parse each top-level value, with its line. Numbers keep their spelling: 1.50 stays '1.50'."""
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
    """Unpack a list, a list under one key, or pandas' default layout. Return None for one question."""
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


def _json(path: Path, text: str, is_header: IsHeader) -> Iterator[Row]:
    for line, value in _json_values(path, text):
        items = _json_items(value, is_header)
        for number, item in enumerate([value] if items is None else items, 1):
            place = f"{path}, line {line}" if items is None else f"{path}, item {number}"
            if not isinstance(item, dict):
                raise LabError(f"{place}: {excerpt(item)} is not an object. Write one object a question.")
            if any_filled(item.values()):
                yield Row(place, item)
