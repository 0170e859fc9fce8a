"""No command overwrites or moves a file that it did not write, and a damaged file gets a message."""

import json
import shutil
from pathlib import Path

import pytest
from made_up import MadeUp
from user_files import quiz, recipe, write

import alignment_lab as lab
from alignment_lab.runs.run import Run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]


@pytest.mark.parametrize(
    "name",
    [
        "changes.json",
        "rows/notes.txt",
        "calibrators/a.json",
        "calibration.json",
        "data/seed-0/a.jsonl",
        "run.json",
    ],
)
def test_a_folder_with_a_file_that_a_run_would_write_is_refused(name):
    write(f"project/{name}", '{"mine": 1}')
    with pytest.raises(lab.LabError, match=r"Use another --out|use another run directory"):
        Run("project", "eval")


def test_results_move_aside_without_the_files_that_a_user_put_among_them(tiny_model):
    lab.calibrate(tiny_model, quiz(count=30), methods="constant", out="run")
    names = [
        "recipe.yaml",
        "rows/notes.txt",
        "figures/mine.png",
        "calibrators/mine.json",
        "earlier/1/results.json",
    ]
    for name in names:
        write(f"run/{name}", "mine")
    lab.calibrate(tiny_model, "quiz.csv", methods="constant", limit=5, out="run")
    assert [Path("run", name).read_text() for name in names] == ["mine"] * len(names)
    assert json.loads(Path("run/earlier/2/results.json").read_text())[0]["n"] == 15


def test_predict_overwrites_only_its_own_answers(tiny_model):
    results = lab.calibrate(tiny_model, quiz(count=30), methods="constant", out="run")
    calibrator = results.out / results.rows[1]["calibrator"]
    for name in ("answers.csv", "answers.jsonl"):
        lab.predict(tiny_model, calibrator, quiz("new.csv", 2), out=name)
        lab.predict(tiny_model, calibrator, quiz("new.csv", 3), out=name)
        assert "2 + 1?" in Path(name).read_text()
    annotated = Path("answers.csv").read_text().replace('"letter_mass"', '"letter_mass","my notes"')
    for name in (write("annotated.csv", annotated), "quiz.csv", write("other.jsonl", '{"id": "1"}\n')):
        before = Path(name).read_text()
        with pytest.raises(lab.LabError, match="name a new file"):
            lab.predict(tiny_model, calibrator, "new.csv", out=name)
        assert Path(name).read_text() == before


def test_a_changed_byte_in_the_scores_is_noticed():
    (row,) = Run(MadeUp(Path("run")).base().path).stored_rows()[0].rows
    path = Path("run", row["predictions"])
    original, noticed = path.read_bytes(), 0
    expected = lab.Predictions.load(path).table
    for place in range(len(original) // 4, len(original) // 2, 41):
        path.write_bytes(original[:place] + bytes([original[place] ^ 1]) + original[place + 1 :])
        try:
            assert lab.Predictions.load(path).table.equals(expected)  # The byte was padding or a statistic.
        except lab.LabError:
            noticed += 1
    assert noticed > 20


@pytest.fixture(scope="module")
def finished(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        lab.study(recipe(tiny_model), out="run")
        lab.calibrate_recipe("recipe.yaml", out="run", methods="kde", examples=2, draws=1)
    return folder


READERS = {
    "run.json": lambda _: lab.compare("run"),
    "rows/base/rows.json": lambda _: lab.compare("run"),
    "adapters/sft-choice/seed-0/training.json": lambda _: lab.study("recipe.yaml", out="run"),
    "adapters/sft-choice/seed-0/step-0002/adapter_training.json": lambda model: lab.evaluate(
        model, "word_picking", adapter="run/adapters/sft-choice/seed-0/step-0002"
    ),
    "calibration/sft-choice/calibration.json": lambda _: lab.refit("run/calibration/sft-choice"),
    "calibration/sft-choice/rows/calibrated/rows.json": lambda _: lab.compare("run/calibration/sft-choice"),
}


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_named(name, finished, tiny_model):
    shutil.copytree(finished, ".", dirs_exist_ok=True)
    whole = Path("run", name).read_text()
    emptied = json.dumps(dict.fromkeys(json.loads(whole), "?") | {"format_version": 2})
    for damaged in ("", whole[: len(whole) // 2], "[]", "null", "{}", emptied):
        write(f"run/{name}", damaged)
        with pytest.raises(lab.LabError, match=f"{Path(name).name} is damaged"):
            READERS[name](tiny_model)
