"""Rows of a pandas DataFrame, a `datasets.Dataset` or a list of dicts.

Both libraries are slow to import, so their objects are recognised without importing them.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from alignment_lab.errors import LabError
from alignment_lab.questions.cells import Row, any_filled, distinct_names, excerpt
from alignment_lab.questions.contents import check_rows

if TYPE_CHECKING:
    from datasets import Dataset
    from pandas import DataFrame

QuestionSource: TypeAlias = Union[str, Path, "DataFrame", "Dataset", Sequence[Mapping[str, Any]]]
"""A task's name, a path, or the questions themselves."""

NAME = "questions"
"""What questions in memory are called, in messages and as a task."""


def is_in_memory(source: object) -> bool:
    """Whether `source` holds questions itself, and is not a name, a path, or a list of tasks."""
    if isinstance(source, Mapping):  # Such as a DatasetDict, which `memory_rows` explains.
        return True
    if isinstance(source, list | tuple):
        return any(isinstance(item, Mapping) for item in source)
    return _is_a(source, "pandas", "DataFrame") or _is_a(source, "datasets", "Dataset")


def memory_rows(source: Any) -> list[Row]:
    """Return every row that is not empty, with plain Python values in its cells."""
    if _is_a(source, "pandas", "DataFrame"):
        read = _frame_rows
    elif _is_a(source, "datasets", "Dataset"):
        read = _dataset_rows
    elif isinstance(source, list | tuple):
        read = _list_rows
    elif _is_a(source, "datasets", "DatasetDict"):
        raise LabError(f"The DatasetDict holds the splits {', '.join(map(str, source))}. Give one of them.")
    else:
        raise LabError(
            f"Questions cannot be read from a {type(source).__name__}. Give a path, a pandas DataFrame, "
            "a datasets.Dataset or a list of dicts."
        )
    check_rows(f"The {type(source).__name__}", len(source))
    rows = [Row(place, _plain_value(cells)) for place, cells in read(source)]
    _restore_integers(rows)
    rows = [row for row in rows if any_filled(row.cells.values())]
    if not rows:
        raise LabError(f"The {type(source).__name__} holds no questions. Add one a row.")
    return rows


def _is_a(value: object, module: str, name: str) -> bool:
    """Call isinstance without an import: an object cannot belong to a library that is not loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _frame_rows(frame: Any) -> Iterator[Row]:
    labels = frame.index
    if any(name is not None and name not in frame.columns for name in labels.names):
        frame = frame.reset_index(allow_duplicates=True)  # As after set_index("id").
    names = distinct_names(map(str, frame.columns))
    # Going by columns keeps each column's own type, where a row would be cast to one type for all.
    for label, *cells in zip(labels, *(column.array for _, column in frame.items()), strict=True):
        yield Row(f"{NAME}, index {label}", dict(zip(names, cells, strict=True)))


def _dataset_rows(dataset: Any) -> Iterator[Row]:
    from alignment_lab.questions.arrow import records

    classes = {name: each.names for name, each in dataset.features.items() if hasattr(each, "names")}
    for index, cells in enumerate(records(dataset.with_format("arrow")[:], classes)):
        yield Row(f"{NAME}[{index}]", cells)


def _list_rows(items: Any) -> Iterator[Row]:
    for index, item in enumerate(items):
        if not isinstance(item, Mapping):
            raise LabError(f"{NAME}[{index}]: {excerpt(item)} is not a dict. Give one dict a question.")
        yield Row(f"{NAME}[{index}]", dict(item))


def _plain_value(value: Any) -> Any:
    """Convert NumPy's and pandas' values to Python's, and every kind of missing value to None."""
    if isinstance(value, Mapping):
        return {str(key): _plain_value(each) for key, each in value.items()}
    if isinstance(value, list | tuple) or (_is_a(value, "numpy", "ndarray") and value.ndim):
        return [_plain_value(each) for each in value]
    if _is_a(value, "numpy", "floating"):
        value = float(str(value))  # A float32 of 0.1 stays 0.1.
    elif _is_a(value, "numpy", "generic"):
        value = value.item()
    is_nan = isinstance(value, float) and value != value
    return None if is_nan or type(value).__name__ in ("NAType", "NaTType") else value


def _restore_integers(rows: list[Row]) -> None:
    """Turn 3.0 back into 3 where pandas made a column of integers float because it has gaps."""
    with_gaps = {name for row in rows for name, value in row.cells.items() if value is None}
    for name in with_gaps:
        filled = [row.cells for row in rows if row.cells.get(name) is not None]
        if all(isinstance(cells[name], float) and cells[name].is_integer() for cells in filled):
            for cells in filled:
                cells[name] = int(cells[name])
