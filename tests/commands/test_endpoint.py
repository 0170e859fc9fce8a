"""eval, calibrate and predict through a stand-in server."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from model_server import answering_model, serving
from transformers import AutoModelForCausalLM

import alignment_lab as lab
from alignment_lab.models.endpoint import KEY_VARIABLE
from alignment_lab.models.folding import fold_temperature
from alignment_lab.models.served import EndpointScorer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]


def sums(count, start=0):
    return [
        {
            "question": f"What follows {n}?",
            "options": [f"n{n + 1}", f"n{n + 5}", f"n{n + 9}"],
            "answer": "ABC"[n % 3],
        }
        for n in range(start, start + count)
    ]


def probabilities(answers):
    return np.array([answer["probabilities"] for answer in answers])


@pytest.fixture(scope="module")
def model(tmp_path_factory, byte_level):
    return answering_model(tmp_path_factory.mktemp("answering"), byte_level)


@pytest.fixture(scope="module")
def other(tmp_path_factory, byte_level):
    return answering_model(tmp_path_factory.mktemp("other"), byte_level, seed=1)


@pytest.fixture(scope="module")
def calibrator(model, tmp_path_factory):
    run = tmp_path_factory.mktemp("calibration")
    lab.calibrate(model, sums(8), methods="constant", out=run)
    return next(run.glob("calibrators/*constant.json"))


def test_eval_equals_local_imports_no_torch_and_keeps_the_key_to_itself(model, tmp_path):
    key = "sk-a-key-that-is-secret"
    (tmp_path / "exam.jsonl").write_text("\n".join(map(json.dumps, sums(12))))
    program = (
        "import sys; from alignment_lab.cli import app; app(sys.argv[1:], standalone_mode=False); "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    with serving(model, key=key) as server:
        words = f"eval --model served --endpoint {server.url} --task exam.jsonl --shots 0,2 --out run --json"
        done = subprocess.run(
            [sys.executable, "-c", program, *words.split()],
            env=os.environ | {KEY_VARIABLE: key},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    local = lab.evaluate(model, "exam.jsonl", shots=[0, 2]).rows
    for row, expected in zip(json.loads(done.stdout), local, strict=True):
        assert row["n_missing_letters"] == 0
        for metric in ("n", "accuracy", "nll", "confidence", "letter_mass"):
            assert row[metric] == pytest.approx(expected[metric], abs=1e-4)
    written = [file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert not any(key.encode() in each for each in [*written, done.stdout.encode(), done.stderr.encode()])


def test_missing_letters_are_counted_in_rows_cautions_and_answers(model, calibrator):
    with serving(model, hidden=("B",)) as server:
        results = lab.evaluate("served", sums(6), endpoint=server.url, out="run", samples="samples.jsonl")
        (answer,) = lab.predict("served", calibrator, sums(1), endpoint=server.url)
    (row,) = results.rows
    assert (row["n_missing_letters"], row["n_missing_identifier"]) == (6, 0)
    assert 0 < row["missing_letters_bound"] < 0.01 and np.isfinite(row["nll"])
    for table in (results.table(), lab.write_report("run").table()):
        assert "in 6 questions the server did not list every letter" in " ".join(table.split())
    assert answer["missing_letters"] == ["B"] and answer["probabilities"][1] > 0


def test_a_run_resumes_and_is_scored_again_only_if_the_server_has_changed(model, other, monkeypatch, capsys):
    monkeypatch.setattr(EndpointScorer, "questions_per_part", 10)
    with serving(model, fails_after=50) as server:

        def evaluated():
            server.requests.clear()
            (row,) = lab.evaluate("served", sums(30), endpoint=server.url, out="run").rows
            return row, len(server.questions_asked("follows")) // 2

        with pytest.raises(lab.LabError, match="stored scores are kept"):
            evaluated()
        server.fails_after = None
        first, asked = evaluated()
        assert (first["n"], asked) == (30, 10 + 4)  # the last part, and four to check the stored ones
        assert evaluated() == (first, 4)
        server.load(other)
        changed, asked = evaluated()
    assert asked == 4 + 30 and changed["weights"] != first["weights"]
    assert changed["nll"] == pytest.approx(lab.evaluate(other, sums(30)).rows[0]["nll"], abs=1e-4)
    assert "does not give the scores that run holds" in capsys.readouterr().err


def test_the_checks_work_and_a_question_that_is_too_long_is_counted(model, calibrator, monkeypatch):
    monkeypatch.setattr(EndpointScorer, "questions_per_part", 1)
    questions = [{"question": "word " * 300, "options": ["a", "b"], "answer": "A"}, *sums(3)]
    options = {"rotate": True, "generate": True, "samples": "samples.jsonl"}
    with serving(model, context=101) as server:
        (row,) = lab.evaluate("served", questions, endpoint=server.url, **options).rows
        answers = lab.predict("served", calibrator, questions, endpoint=server.url)
        with pytest.raises(lab.LabError, match="fits the server's context"):
            lab.evaluate("served", questions[:1], endpoint=server.url)
    (expected,) = lab.evaluate(model, questions, max_length=100, **options).rows
    assert (row["n"], row["n_skipped"]) == (3, 1)
    for key in ("order_consistency", "text_agreement", "text_no_answer", "nll"):
        assert row[key] == pytest.approx(expected[key], abs=1e-4)
    assert [answer["answer"] is None for answer in answers] == [True, False, False, False]


def test_a_calibrator_fitted_through_a_server_serves_that_server_alone(model, other, tmp_path):
    options = {"labelled": sums(30, 100), "methods": "temperature,undo", "base": other}
    local = lab.calibrate(model, sums(8), out="local", **options)
    with serving(model) as server:
        served = lab.calibrate("served", sums(8), endpoint=server.url, out="run", **options)
        assert [row["nll"] for row in served.rows] == pytest.approx(
            [row["nll"] for row in local.rows], abs=1e-4
        )
        calibrator = next(tmp_path.glob("run/calibrators/*undo.json"))
        answers = lab.predict("served", calibrator, sums(3, 50), endpoint=server.url)
        server.load(other)
        with pytest.raises(lab.LabError, match="does not answer as served did"):
            lab.predict("served", calibrator, sums(3, 50), endpoint=server.url)
        assert len(lab.predict("served", calibrator, sums(3, 50), endpoint=server.url, force=True)) == 3
    expected = lab.predict(model, tmp_path / "local/calibrators" / calibrator.name, sums(3, 50))
    np.testing.assert_allclose(probabilities(answers), probabilities(expected), atol=1e-4)
    with pytest.raises(lab.LabError, match="fitted through --endpoint"):
        lab.export(model, calibrator, "exported")


def test_the_temperature_is_applied_once_whatever_is_served_with_whichever_calibrator(
    model, other, calibrator
):
    expected = probabilities(lab.predict(model, calibrator, sums(3)))
    lab.export(model, calibrator, "exported")
    for weights, given in [(model, calibrator), ("exported", calibrator), ("exported", "exported")]:
        with serving(weights) as server:
            answers = lab.predict("served", given, sums(3), endpoint=server.url)
        np.testing.assert_allclose(probabilities(answers), expected, atol=1e-4)
    for weights, given in [(other, calibrator), (model, "exported")]:
        with serving(weights) as server, pytest.raises(lab.LabError, match="does not answer as"):
            lab.predict("served", given, sums(3), endpoint=server.url)


def test_a_calibrator_that_cannot_recognise_its_model_is_not_applied_to_a_server(model, calibrator, tmp_path):
    content = json.loads(calibrator.read_text())
    del content["meant_for"]["probe"]
    (tmp_path / "old.json").write_text(json.dumps(content))
    with serving(model) as server, pytest.raises(lab.LabError, match="cannot be checked"):
        lab.predict("served", "old.json", sums(1), endpoint=server.url)
    with serving(lab.export(model, "old.json", "exported").path) as server:
        answers = lab.predict("served", "exported", sums(1), endpoint=server.url)
    expected = lab.predict(model, calibrator, sums(1))
    np.testing.assert_allclose(probabilities(answers), probabilities(expected), atol=1e-4)


def test_two_models_with_a_high_temperature_folded_in_are_told_apart(model, other):
    nlls = []
    for name, folder in {"first": model, "second": other}.items():
        network = AutoModelForCausalLM.from_pretrained(folder)
        fold_temperature(network, 100)
        network.save_pretrained(shutil.copytree(folder, name))
        with serving(name) as server:
            (row,) = lab.evaluate("served", sums(12), endpoint=server.url, out="run").rows
        nlls.append((row["nll"], lab.evaluate(name, sums(12)).rows[0]["nll"]))
    np.testing.assert_allclose(*zip(*nlls, strict=True), atol=1e-5)


def test_predict_goes_on_after_a_server_failed(model, calibrator, monkeypatch):
    monkeypatch.setattr(EndpointScorer, "questions_per_part", 10)
    with serving(model, fails_after=50) as server:
        with pytest.raises(lab.LabError, match="500"):
            lab.predict("served", calibrator, sums(30), endpoint=server.url, out="answers.jsonl")
        server.fails_after, server.requests = None, []
        answers = lab.predict("served", calibrator, sums(30), endpoint=server.url, out="answers.jsonl")
    assert len(answers) == 30 and len(server.questions_asked("follows")) == 2 * 20


@pytest.mark.parametrize(
    "option",
    [
        {"adapter": "a"},
        {"device": "cpu"},
        {"precision": "bf16"},
        {"revision": "r"},
        {"max_length": 9},
        {"token_budget": 9},
    ],
)
def test_options_for_loading_weights_are_refused_before_anything_is_sent(model, option):
    with serving(model) as server, pytest.raises(lab.LabError, match="set it where the server is started"):
        lab.evaluate("served", sums(2), endpoint=server.url, **option)
    assert not server.headers


def test_the_chat_style_is_reused_and_a_base_that_the_server_lists_is_taken_from_it(model, tmp_path):
    with serving(model, name=str(model)) as server:
        options = {
            "endpoint": server.url,
            "base": str(model),
            "methods": "undo",
            "style": "chat",
            "out": "run",
        }
        lab.calibrate(model, sums(12), **options)
        server.requests.clear()
        lab.calibrate(model, sums(12), **options)
        assert len(server.requests) <= 2 * (3 + 4 * 2)  # first contact, and four stored prompts
        calibrator = lab.Calibrator.load(next(tmp_path.glob("run/calibrators/*undo.json")))
        answers = lab.predict(model, calibrator, sums(2), endpoint=server.url)
    assert calibrator.fitted_on.base_weights.startswith("served")
    assert calibrator.fits[""].temperature == pytest.approx(1, abs=1e-3)
    assert [each["confidence"] for each in answers] == pytest.approx(
        [each["uncalibrated_confidence"] for each in answers], abs=1e-3
    )
