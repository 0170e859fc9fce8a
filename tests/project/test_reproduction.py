import json
import re
from itertools import chain
from pathlib import Path

import claims
import pytest
from claims import Estimate
from collect import collect
from made_up import MadeUp, world
from scipy.special import log_softmax

import alignment_lab as lab
from alignment_lab.eval.scores import Scores

ROOT = Path(__file__).parents[2]
YES, NO, OPEN = "reproduced", "not reproduced", "inconclusive"
PAPER = {"sft-format": 1, "dpo-format": 1, "sft-choice": 2, "sft-mixed": 2, "dpo-mixed": 2, "dpo-choice": 4}


def between(low, high):
    return Estimate((low + high) / 2, low, high)


@pytest.mark.parametrize(
    ("other", "identifier", "expected"),
    [
        ({}, 0.9, {3: YES, 4: YES}),
        ({}, 0.1, {3: NO, 4: YES}),
        ({"dpo-format": 2}, 0.9, {3: NO, 4: YES}),
        ({"sft-choice": 8}, 0.9, {3: YES, 4: NO}),
        ({"sft-mixed": 1}, 0.9, {3: YES, 4: NO}),
        ({"sft-choice": 4}, 0.9, {3: YES, 4: OPEN}),
    ],
)
def test_a_planted_study_gets_the_verdicts_that_were_planted(other, identifier, expected, tmp_path):
    study = MadeUp(tmp_path, task="mmlu").base({}, {"shots": 5, "identifier": 0.99})
    for scheme, sharpness in (PAPER | other).items():
        study.scheme(scheme, sharpness, identifier=identifier)
    assert claims.judge_schemes(tmp_path) == {1: YES, **expected}


@pytest.mark.parametrize(
    ("accuracy", "expected"), [((-0.1, 0.05), YES), ((-0.2, 0.05), OPEN), ((-0.4, -0.25), NO)]
)
def test_format_preference_must_outweigh_any_other_change_twice(accuracy, expected):
    changes = {"format_prob": between(0.3, 0.4), "confidence": between(0, 0), "accuracy": between(*accuracy)}
    assert claims.format_preference(changes) == expected


@pytest.mark.parametrize(("ends", "expected"), [((0.06, 0.2), YES), ((0.04, 0.2), OPEN), ((0, 0.04), NO)])
def test_the_aligned_model_must_pass_the_margin_in_both_settings(ends, expected):
    assert claims.aligned_overconfidence([between(0.1, 0.2), between(*ends)]) == expected


@pytest.mark.parametrize(("ends", "expected"), [((-0.2, -0.1), YES), ((-0.1, 0.1), OPEN), ((0.1, 0.2), NO)])
def test_matching_the_base_must_beat_every_other_method(ends, expected):
    assert claims.matching_the_base([between(-0.2, -0.1), between(*ends)]) == expected


@pytest.mark.parametrize(
    ("format", "choice", "answer"), [(1, 3, "yes"), (3, 3, "no"), (1, 1, "no"), (1.2, 3, "inconclusive")]
)
def test_an_objective_splits_only_if_its_format_is_harmless_and_its_choice_harmful(
    format, choice, answer, tmp_path, capsys
):
    study = MadeUp(tmp_path, task="mmlu").base({}, {"shots": 5, "identifier": 0.99})
    study.scheme("kto-format", format, identifier=0.9).scheme("kto-choice", choice)
    assert claims.judge_schemes(tmp_path) == {1: YES}
    assert re.search(rf"^\| KTO \|.*\| {answer} \|$", capsys.readouterr().out, re.MULTILINE)


def test_a_gap_in_ece_is_the_mean_over_the_sets_and_is_less_sure_if_they_disagree():
    logits, answers = world(2000)

    def at(*sharpnesses):
        return [Scores(log_softmax(each * logits, axis=1), answers) for each in sharpnesses]

    one, same, mixed = (claims.ece_gap(at(4), at(*sets)) for sets in ([1], [1] * 4, [1, 1, 1, 4]))
    assert (same.value, same.low, same.high) == pytest.approx((one.value, one.low, one.high), abs=0.01)
    assert mixed.value == pytest.approx(0.75 * one.value) and one.high < 0 < mixed.high


def test_scores_of_other_questions_get_no_verdict(tmp_path):
    MadeUp(tmp_path, task="mmlu").base({}, {"shots": 5}).scheme("sft-choice", 2, text="Another")
    with pytest.raises(lab.LabError, match="differ in questions"):
        claims.judge_schemes(tmp_path)


def test_a_collected_run_compares_as_before_and_holds_no_text_or_folder(tmp_path):
    run, out, recipe = tmp_path / "run", tmp_path / "out", {"eval": {"data": {"mmlu": "/secret/mmlu"}}}
    study = MadeUp(run, text="secret", config=recipe).base().scheme("sft-choice", 2)
    study.run.begin("alignment-lab study made-up eval.data.mmlu=/secret/mmlu", recipe=recipe)
    collect(run, out)
    assert lab.compare([out]).rows == lab.compare([run]).rows
    stored = [lab.Predictions.load(path).table.to_pydict() for path in out.rglob("*.parquet")]
    assert len(stored) == 2
    assert "secret" not in str(stored + [path.read_text() for path in out.rglob("*.json")])


@pytest.mark.slow
def test_the_page_has_the_tables_that_the_stored_scores_give(capsys):
    claims.main([str(ROOT / "reproduction/results")])
    tables = capsys.readouterr().out.strip().split("\n\n")
    page = (ROOT / "docs/reproduction.md").read_text()
    assert len(tables) == 6
    assert [table for table in tables if table not in page] == []


@pytest.mark.slow
def test_every_paired_interval_on_the_page_is_that_of_compare():
    def cell(row, metric):
        return str(Estimate(*(row[f"{metric}_change{end}"] for end in ("", "_low", "_high"))))

    def line(name, text):
        return any(each.startswith(f"| {name} |") and text in each for each in page)

    page = (ROOT / "docs/reproduction.md").read_text().splitlines()
    study = ROOT / "reproduction/results/smollm2-1.7b"
    rows = [row for row in lab.compare(study).rows if (row["task"], row["baseline_shots"]) == ("mmlu", 0)]
    schemes = [row for row in rows if not row["shots"]]
    assert len(schemes) == 6
    for row in schemes:
        for metric in ("format_prob", "accuracy", "confidence", "overconfidence", "nll", "ece"):
            assert line(row["name"], cell(row, metric))
    against = lab.compare(study, baseline="sft-choice").rows
    (lead,) = (row for row in against if (row["task"], row["name"]) == ("mmlu", "dpo-choice"))
    assert line("sft-choice", cell(lead, "overconfidence"))

    calibration = ROOT / "reproduction/results/smollm2-instruct/calibration/last-stage"
    for method in ("none", "temperature", "constant", "kde"):
        (row,) = (row for row in lab.compare(calibration, baseline=method).rows if row["name"] == "base-kl")
        assert line(method, cell(row, "ece"))


def test_the_stored_results_quote_no_question():
    results = ROOT / "reproduction/results"
    calibrators = [lab.Calibrator.load(path) for path in results.rglob("calibrators/*")]
    assert calibrators and not any(each.meant_for.demonstrations for each in calibrators)
    for path in results.parent.rglob("*.parquet"):
        table = lab.Predictions.load(path).table.to_pydict()
        texts = [*table["question"], *table["prompt"], *chain(*table["options"])]
        assert all(re.fullmatch("[0-9a-f]{8}", text) for text in texts)


def test_a_data_folder_named_like_the_task_does_not_rename_the_task(tmp_path):
    study = MadeUp(tmp_path / "run", task="mmlu").base().scheme("sft-choice", 2)
    study.run.begin("alignment-lab study made-up", recipe={"eval": {"data": {"mmlu": "mmlu"}}})
    collect(study.path, tmp_path / "out")
    assert lab.compare([tmp_path / "out"]).rows == lab.compare([study.path]).rows


def test_a_collected_calibrator_keeps_its_fit_and_loses_its_demonstrations(tmp_path):
    stored = json.loads(next((ROOT / "reproduction/results").rglob("*base-kl.json")).read_text())
    shown = {"id": "1", "text": "secret", "options": ["a", "b"], "answer": 0, "subject": ""}
    stored["meant_for"] |= {"demonstrations": {"": [shown]}, "weights": "w"}
    run = MadeUp(tmp_path / "run").run
    run.begin("alignment-lab study made-up", recipe={"eval": {"data": {}}})
    (run.path / "calibrators").mkdir()
    (run.path / "calibrators/one.json").write_text(json.dumps(stored))
    collect(run.path, tmp_path / "out")
    copy = json.loads((tmp_path / "out/calibrators/one.json").read_text())
    assert copy["fits"] == stored["fits"]
    assert "secret" not in str(copy) and not copy["meant_for"]["weights"]
