"""DataFrames, `datasets` objects, lists of dicts and saved data sets give the same questions as a file."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from datasets import ClassLabel, Dataset, DatasetDict

from alignment_lab.errors import LabError
from alignment_lab.questions.question import Question
from alignment_lab.questions.tasks import is_in_memory, load_task, read_questions

EXPECTED = [Question("7", "Twice 2?", ("3", "4", "5"), 1), Question("8", "Twice 3?", ("6", "7"), 0)]
COLUMNS = [
    {"id": 7, "question": "Twice 2?", "A": 3, "B": 4, "C": 5, "answer": "B"},
    {"id": 8, "question": "Twice 3?", "A": 6, "B": 7, "C": None, "answer": "A"},
]
LISTS = [{"id": q.id, "question": q.text, "choices": list(q.options), "answer": q.answer} for q in EXPECTED]


def with_class_labels():
    return Dataset.from_list(LISTS).cast_column("answer", ClassLabel(names=["A", "B", "C"]))


SOURCES = {
    "dicts": lambda: COLUMNS,
    "tuples and NumPy numbers": lambda: [
        row | {"choices": tuple(row["choices"]), "answer": np.int64(row["answer"])} for row in LISTS
    ],
    "integers turned floats": lambda: pd.DataFrame(COLUMNS),
    "their records": lambda: pd.DataFrame(COLUMNS).to_dict("records"),
    "nullable types": lambda: pd.DataFrame(COLUMNS).convert_dtypes(),
    "an empty row": lambda: pd.DataFrame([LISTS[0], {}, LISTS[1]]),
    "ids as the index": lambda: pd.DataFrame(COLUMNS).set_index("id"),
    "arrays in cells": lambda: Dataset.from_list(LISTS).to_pandas(),
    "Dataset": lambda: Dataset.from_list(LISTS),
    "Dataset from pandas": lambda: Dataset.from_pandas(pd.DataFrame(COLUMNS)),
    "selected and formatted": lambda: Dataset.from_list(LISTS[::-1]).select([1, 0]).with_format("numpy"),
    "ClassLabel": with_class_labels,
}


@pytest.mark.parametrize("name", SOURCES)
def test_tables_in_memory_give_the_same_questions(name):
    source = SOURCES[name]()
    task = load_task(source)
    assert is_in_memory(source)
    assert (task.name, list(task.questions)) == ("questions", EXPECTED)


def test_the_users_rows_are_not_changed():
    rows = pd.DataFrame(COLUMNS).to_dict("records")
    read_questions(rows)
    assert repr([row["C"] for row in rows]) == "[5.0, nan]"


def test_floats_keep_their_digits():
    frame = pd.DataFrame({"question": ["Which?"], "A": np.float32([0.1]), "B": [2.0], "answer": ["A"]})
    assert read_questions(frame)[0].options == ("0.1", "2.0")
    assert read_questions(Dataset.from_pandas(frame))[0].options == ("0.1", "2.0")


def test_class_labels_stand_for_their_names(tmp_path):
    rows = [{"question": "Cold?", "choices": ["Yes", "No"], "label": i, "subject": 0} for i in (1, 0)]
    dataset = Dataset.from_list(rows).cast_column("label", ClassLabel(names=["no", "yes"]))
    dataset = dataset.cast_column("subject", ClassLabel(names=["ice"]))
    dataset.save_to_disk(tmp_path)
    for source in (dataset, tmp_path):
        assert [(each.answer, each.subject) for each in read_questions(source)] == [(0, "ice"), (1, "ice")]
        assert [each.answer for each in read_questions(source, answer_base=0)] == [1, 0]


@pytest.mark.parametrize(
    "source", ["mmlu", Path("a.csv"), ["mmlu", Path("a.csv")], [pd.DataFrame()], [], None]
)
def test_names_paths_and_lists_of_tasks_are_not_in_memory(source):
    assert not is_in_memory(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([LISTS[0], LISTS[1] | {"question": "Cut \ud83d"}], r"questions\[1\]: .* half of a character"),
        ([LISTS[0], "mmlu"], r"questions\[1\]: 'mmlu' is not a dict"),
        (
            pd.DataFrame([LISTS[0], LISTS[1] | {"question": None}], index=[4, 9]),
            "index 9: the question is empty",
        ),
        (pd.DataFrame([["Q", "x", "y", "z", "A"]], columns=["question", *"ABB", "answer"]), "the same name"),
        (pd.DataFrame(), "holds no questions"),
        (DatasetDict(train=Dataset.from_list(LISTS), test=Dataset.from_list(LISTS)), "splits train, test"),
        (LISTS[0], "cannot be read from a dict"),
    ],
    ids=range(7),
)
def test_broken_tables_are_refused_with_their_place(source, message):
    with pytest.raises(LabError, match=message):
        read_questions(source)


def test_a_saved_data_set_is_a_task(tmp_path):
    with_class_labels().save_to_disk(tmp_path / "sums", num_shards=2)
    DatasetDict(train=with_class_labels()).save_to_disk(tmp_path / "one_split")
    task = load_task(tmp_path / "sums")
    assert (task.name, list(task.questions)) == ("sums", EXPECTED)
    assert read_questions(tmp_path / "one_split") == EXPECTED


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(LabError, match=r"not one from save_to_disk.*--data"):
        load_task(tmp_path)
    DatasetDict(train=with_class_labels(), test=with_class_labels()).save_to_disk(tmp_path)
    with pytest.raises(LabError, match="holds the splits train, test"):
        load_task(tmp_path)
    (shard,) = (tmp_path / "test").glob("*.arrow")
    shard.write_bytes(shard.read_bytes()[:-50])
    with pytest.raises(LabError, match="not a whole saved data set"):
        load_task(tmp_path / "test")


@pytest.mark.slow
def test_dicts_and_saved_data_sets_are_read_without_the_slow_libraries(tmp_path):
    with_class_labels().save_to_disk(tmp_path)
    script = (
        "import sys; from alignment_lab.questions.tasks import read_questions as read;"
        f"print(read({COLUMNS}) == read(sys.argv[1]), {{'torch', 'datasets', 'pandas'}} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "True set()\n"
