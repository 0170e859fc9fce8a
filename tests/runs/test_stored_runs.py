"""What earlier releases stored has to open. Never regenerate tests/stored/: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest

import alignment_lab as lab
from alignment_lab.calibration.stored import read_results
from alignment_lab.eval.measures import measure
from alignment_lab.runs.run import Run


@pytest.fixture(params=sorted(path.name for path in (Path(__file__).parents[1] / "stored").iterdir()))
def stored(request, tmp_path, monkeypatch):
    """A random tiny model, a study of it with a calibration, and a file of questions."""
    monkeypatch.chdir(
        shutil.copytree(Path(__file__).parents[1] / "stored" / request.param, tmp_path / "stored")
    )


def figures(rows):
    return [row[key] for row in rows for key in ("n", "accuracy", "confidence", "ece", "format_prob")]


def rows_in(folder):
    return json.loads(Path(folder, "results.json").read_text())


def test_a_stored_study_goes_on_without_computing_anything_again(stored, monkeypatch):
    monkeypatch.setattr("alignment_lab.models.loading.Model.module", None)
    expected = rows_in("study")
    assert figures(row for each in Run("study").stored_rows() for row in each.rows) == figures(expected)
    assert figures(lab.study("study/recipe.yaml", out="study").rows) == pytest.approx(figures(expected))


def test_a_stored_adapter_scores_as_it_did(stored):
    expected = rows_in("study")[-1]
    adapter = "study/adapters/dpo-choice/seed-0/step-0002"
    rows = lab.evaluate("model", "word_picking", adapter=adapter, limit=expected["n"], device="cpu").rows
    assert figures(rows) == pytest.approx(figures([expected]), rel=1e-4)


def test_a_stored_calibration_is_refitted_and_its_calibrators_predict(stored):
    folder = Path("study/calibration/dpo-choice")
    expected = rows_in(folder)
    for row in expected:
        options = {"adapter": "study/adapters/dpo-choice/seed-0/step-0002", "device": "cpu"}
        answers = lab.predict("model", folder / row["calibrator"], "questions.jsonl", **options)
        mean = sum(each["confidence"] for each in answers) / len(answers)
        assert mean == pytest.approx(row["confidence_normalized"], abs=1e-4)
    assert figures(lab.refit(folder).rows) == pytest.approx(figures(expected))


def test_a_run_of_a_later_format_is_refused(stored):
    manifest = Path("study/run.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(lab.LabError, match="later alignment-lab"):
        Run("study")


def test_a_stored_study_takes_another_seed_and_refuses_other_settings(stored):
    before = lab.compare("study").rows
    lab.study("study/recipe.yaml", {"seeds": [0, 1]}, out="study")
    assert [(row["name"], row["seeds"]) for row in lab.compare("study").rows] == [
        (row["name"], 2) for row in before
    ]
    assert not Path("study/earlier").exists()
    with pytest.raises(lab.LabError, match=r"lora\.r: was 2, is now 4"):
        lab.study("study/recipe.yaml", {"seeds": 2, "lora.r": 4}, out="study")


def test_stored_results_get_todays_intervals_and_reading_them_changes_no_file(stored):
    files = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for result in read_results(Run("study")):
        predictions = result.file.load()
        expected = measure(predictions.letter_logprobs, predictions.answers, predictions.format_logprob)
        assert result.to_json()["intervals"]["ece"] == pytest.approx(expected["intervals"]["ece"])
    changes = {row["name"]: row["ece_change"] for row in lab.compare("study/calibration/dpo-choice").rows}
    expected = {row["method"]: row["ece_change"] for row in rows_in("study/calibration/dpo-choice")[1:]}
    assert changes == pytest.approx(expected)
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == files
