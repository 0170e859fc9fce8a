"""Rows of Arrow data: a Parquet file, or a folder that `Dataset.save_to_disk` wrote."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from alignment_lab.errors import LabError
from alignment_lab.questions.cells import ClassLabel, Row, any_filled, distinct_names
from alignment_lab.questions.contents import check_bytes, check_rows, read_bytes, read_text

ClassNames = Mapping[str, Sequence[str]]
"""The names that the numbers stand for, in each `ClassLabel` column."""


def parquet_rows(path: Path) -> Iterator[Row]:
    try:
        file = pq.ParquetFile(pa.BufferReader(read_bytes(path)))
        check_rows(path, file.metadata.num_rows)
        yield from _rows(path, file.iter_batches(batch_size=256), {})
    except (pa.ArrowException, OSError) as error:
        raise LabError(f"{path} is not a whole Parquet file ({error}). Save or download it again.") from error


def saved_dataset_rows(folder: Path) -> Iterator[Row]:
    """Read a saved `Dataset`, or a saved `DatasetDict` that has only one split."""
    try:
        folder = _only_split(folder)
        if not (folder / "state.json").is_file():
            raise LabError(
                f"{folder} is a folder, but not one from save_to_disk. Give a file of questions, "
                f"or a shipped task's name with --data {folder}."
            )
        shards = [folder / each["filename"] for each in _json(folder / "state.json")["_data_files"]]
        check_bytes(folder, sum(shard.stat().st_size for shard in shards))
        features = _json(folder / "dataset_info.json")["features"]
        classes = {name: each["names"] for name, each in features.items() if "names" in each}
        batches = (batch for shard in shards for batch in pa.ipc.open_stream(read_bytes(shard)))
        yield from _rows(folder, batches, classes)
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise LabError(f"{folder} is not a whole saved data set ({error}). Save it again.") from error


def records(batch: pa.RecordBatch | pa.Table, classes: ClassNames) -> Iterator[dict[str, Any]]:
    """Convert each row to Python values."""
    names = distinct_names(batch.column_names)
    columns = [
        _values(column, classes.get(name, ())) for name, column in zip(names, batch.columns, strict=True)
    ]
    return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def _values(column: pa.Array | pa.ChunkedArray, class_names: Sequence[str]) -> list[Any]:
    if class_names:  # A row without a label holds -1.
        labels = {number: ClassLabel(number, name) for number, name in enumerate(class_names)}
        return [labels.get(number) for number in column.to_pylist()]
    # Widened directly, a float32 of 0.1 would be shown as 0.10000000149011612.
    if column.type == pa.float32():
        column = column.cast(pa.string()).cast(pa.float64())
    elif column.type == pa.list_(pa.float32()):
        column = column.cast(pa.list_(pa.string())).cast(pa.list_(pa.float64()))
    return column.to_pylist()


def _rows(source: Path, batches: Iterable[pa.RecordBatch], classes: ClassNames) -> Iterator[Row]:
    size = number = 0
    for batch in batches:
        size += batch.nbytes
        check_bytes(source, size)
        for cells in records(batch, classes):
            number += 1
            if any_filled(cells.values()):
                yield Row(f"{source}, row {number}", cells)


def _only_split(folder: Path) -> Path:
    if not (folder / "dataset_dict.json").is_file():
        return folder
    splits = _json(folder / "dataset_dict.json")["splits"]
    if len(splits) > 1:
        raise LabError(
            f"{folder} holds the splits {', '.join(splits)}. Give one of them, as in {folder / splits[-1]}."
        )
    return folder / splits[0]


def _json(path: Path) -> Any:
    return json.loads(read_text(path))
