"""Read an xlsx file's cells as the spreadsheet shows them, such as 50% where it stores 0.5."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import openpyxl

from alignment_lab.errors import LabError
from alignment_lab.questions.cells import Unreadable

_LITERAL = r'(?:"[^"]*"|\\.|[$€£¥% ])*'
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})([#,]*0+)(?:\.(0+))?({_LITERAL})")
_RETYPE = "Format the column as Text and type the value again."


class Workbook:
    def __init__(self, path: Path, content: bytes) -> None:
        self._path, self._content = path, content
        with self._reading(), ZipFile(io.BytesIO(content)) as archive:
            self.unpacked_bytes = sum(member.file_size for member in archive.infolist())

    @property
    def sheets(self) -> list[str]:
        return [sheet.title for sheet in self._typed.worksheets if sheet.sheet_state == "visible"]

    def grid(self, sheet: str) -> Iterator[tuple[int, list[Any]]]:
        results = None
        for number, cells in enumerate(self._rows(self._typed, sheet), 1):
            if not any(cell.data_type == "f" for cell in cells):
                yield number, [_shown(cell) for cell in cells]
                continue
            # openpyxl reads either formulas or their results. Telling a missing result takes both.
            results = results or enumerate(self._rows(self._computed, sheet), 1)
            computed = next(row for at, row in results if at == number)
            yield number, [_result(*pair) for pair in zip(cells, computed, strict=True)]

    @cached_property
    def _typed(self) -> Any:
        return self._open(data_only=False)

    @cached_property
    def _computed(self) -> Any:
        return self._open(data_only=True)

    def _open(self, data_only: bool) -> Any:
        with self._reading(), warnings.catch_warnings(action="ignore"):
            return openpyxl.load_workbook(io.BytesIO(self._content), read_only=True, data_only=data_only)

    def _rows(self, book: Any, sheet: str) -> Iterator[Any]:
        with self._reading():
            book[sheet].reset_dimensions()  # Some programs record a size that leaves rows out.
            yield from book[sheet].iter_rows()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A damaged file surfaces as a zip, XML, key or value error.
            raise LabError(
                f"{self._path} is not a readable xlsx workbook ({error}). Save it again, without a password."
            ) from error


def _result(typed: Any, computed: Any) -> str | Unreadable:
    missing = computed.value is None and computed.data_type == "n"
    if typed.data_type == "f" and (missing or computed.data_type == "e"):
        return Unreadable(
            f"cell {typed.coordinate} is the formula {typed.value}, which has no result. {_RETYPE}"
        )
    return _shown(computed)


def _shown(cell: Any) -> str | Unreadable:
    value = cell.value
    if value is None or isinstance(value, str | bool):
        return "" if value is None else str(value)
    style = cell.number_format
    if isinstance(value, date) and style.lower().replace("\\", "").removesuffix(";@") == "yyyy-mm-dd":
        return f"{value:%Y-%m-%d}"
    if not isinstance(value, int | float):
        return Unreadable(
            f"cell {cell.coordinate} is stored as the date or time {value}, so its text is not known "
            f"(spreadsheets turn 1/2 into a date). {_RETYPE}"
        )
    return _number(value, style) or Unreadable(
        f"cell {cell.coordinate} is {value} in the format '{style}', so its text is not known. {_RETYPE}"
    )


def _number(value: float, style: str) -> str | None:
    """Write `value` in a plain, zero-padded, fixed-point, percent or currency format, or return None."""
    exact = Decimal(f"{value:.15g}")  # A spreadsheet keeps 15 digits.
    if style in ("General", "@"):
        return f"{exact:f}"
    sections = re.sub(r"_.|\*.", "", re.sub(r"\[\$([^\]-]*)[^\]]*\]", r'"\1"', style)).split(";")
    match = _NUMBER_FORMAT.fullmatch(sections[0])
    if not match or (value < 0 and len(sections) > 1) or (value == 0 and len(sections) > 2):
        return None
    before, whole, decimals, after = match.groups("")
    percent = "%" in re.sub(r'"[^"]*"|\\.', "", before + after)
    rounded = (abs(exact) * (100 if percent else 1)).quantize(
        Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400)
    )
    width = whole.count("0") + (len(decimals) + 1 if decimals else 0)
    digits = f"{rounded:0{width}{',' if ',' in whole else ''}f}"
    return ("-" if value < 0 else "") + re.sub(r'["\\]', "", before + digits + after)
