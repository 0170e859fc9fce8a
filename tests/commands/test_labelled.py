"""`calibrate --labelled`, `undo`, the recommendation, the decisions, and `predict` with all of them."""

import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from parts import save_model, tiny_network
from peft import LoraConfig, get_peft_model
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from transformers import AutoTokenizer
from typer.testing import CliRunner

import alignment_lab as lab
from alignment_lab.calibration import fit
from alignment_lab.cli import app
from alignment_lab.models.local import LocalScorer

pytestmark = pytest.mark.slow
PLANTED = 3.0


def made_up(count, start=0, answer="A", **more):
    """Questions of two to four options. The tiny model's scores depend on their length."""
    rng = np.random.default_rng(start)
    return [
        {
            "question": f"{n}{'?' * rng.integers(1, 9)}",
            "choices": [chr(97 + letter) * rng.integers(1, 4) for letter in rng.permutation(26)[: 2 + n % 3]],
            "answer": answer,
            **more,
        }
        for n in range(start, start + count)
    ]


def written(path, questions):
    path.write_text("".join(json.dumps(question) + "\n" for question in questions))
    return path


def by_method(results):
    return {row["method"]: row for row in results.rows}


def stored(results, kind):
    name = json.loads((results.out / "calibration.json").read_text())["cases"][0][kind]
    return lab.Predictions.load(results.out / (name[0] if isinstance(name, list) else name))


def calibrator_of(results, method):
    return results.out / by_method(results)[method]["calibrator"]


def said(results):
    return " ".join(results.table().split())


def scaled_model(folder, tokenizer, factor):
    model = tiny_network()
    model.lm_head.weight.data *= factor
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def sharp(tmp_path_factory, byte_level):
    return scaled_model(tmp_path_factory.mktemp("sharp"), byte_level, 10)


@pytest.fixture(scope="module")
def questions(sharp, tmp_path_factory):
    """1,700 questions, whose answers are drawn from the sharp model's probabilities at T = 3."""
    asked = made_up(1700)
    results = lab.evaluate(sharp, asked, out=tmp_path_factory.mktemp("truth"))
    logits = lab.Predictions.load(results.out / results.rows[0]["predictions"]).letter_logprobs
    answers = (logits / PLANTED + np.random.default_rng(0).gumbel(size=logits.shape)).argmax(axis=1)
    return [question | {"answer": "ABCD"[answer]} for question, answer in zip(asked, answers, strict=True)]


@pytest.fixture(scope="module")
def fitted(sharp, questions, tmp_path_factory):
    out = tmp_path_factory.mktemp("fitted")
    return lab.calibrate(sharp, questions[:200], labelled=questions[200:], methods="temperature,kde", out=out)


@pytest.fixture(scope="module")
def decided(sharp, questions, fitted, tmp_path_factory):
    out = shutil.copytree(fitted.out, tmp_path_factory.mktemp("decided") / "run")
    options = {"coverage": 0.9, "max_error": 0.1, "methods": "temperature,kde", "out": out}
    return lab.calibrate(sharp, questions[:200], labelled=questions[200:], **options)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    config = LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, target_modules="all-linear")
    get_peft_model(tiny_network(), config).save_pretrained(folder)
    return folder


def test_1500_labels_recover_the_planted_temperature_which_is_recommended(fitted):
    rows, labelled = by_method(fitted), stored(fitted, "labelled")

    def nll(temperature):
        return -log_softmax(labelled.letter_logprobs / temperature, axis=1)[
            np.arange(1500), labelled.answers
        ].mean()

    best = minimize_scalar(nll, bounds=(0.1, 20))
    assert rows["temperature"]["temperature"] == pytest.approx(best.x, rel=1e-4)
    assert rows["temperature"]["temperature"] == pytest.approx(PLANTED, rel=0.15)
    assert rows["none"]["cross_validation"]["nll"] == pytest.approx(nll(1))
    assert best.fun < rows["temperature"]["cross_validation"]["nll"] < best.fun + 0.005
    assert [name for name, row in rows.items() if row["recommended"]] == ["temperature"]
    assert rows["none"]["n"] == 200
    assert "Recommended: temperature" in said(fitted)
    assert "Recommended: temperature" in fitted.report.read_text()
    assert "draw" not in said(fitted)


def test_the_scored_answers_have_no_say_in_the_fit_or_the_recommendation(fitted, sharp, questions, tmp_path):
    surest = stored(fitted, "scored").scores.predicted
    all_right = [each | {"answer": "ABCD"[picked]} for each, picked in zip(questions, surest, strict=False)]
    out = shutil.copytree(fitted.out, tmp_path / "run")
    again = lab.calibrate(sharp, all_right, labelled=questions[200:], methods="temperature,kde", out=out)
    assert by_method(again)["none"]["ece_normalized"] < by_method(again)["temperature"]["ece"]
    for key in ("temperature", "recommended", "cross_validation"):
        assert [row[key] for row in again.rows] == [row[key] for row in fitted.rows]


def test_a_fit_at_its_bound_is_not_recommended(fitted, sharp, questions, tmp_path):
    logits = stored(fitted, "scored").letter_logprobs
    least = np.where(np.isinf(logits), np.inf, logits).argmin(axis=1)
    contrary = [each | {"answer": "ABCD"[worst]} for each, worst in zip(questions, least, strict=False)]
    results = lab.calibrate(sharp, questions[200:220], labelled=contrary, methods="temperature", out=tmp_path)
    assert [(row["temperature"], row["recommended"]) for row in results.rows] == [(1, False), (100, False)]
    assert "None is shown to help" in said(results)
    assert "but T hit its upper bound" in results.report.read_text()


def test_the_papers_orders_are_cross_validated_by_question(sharp, questions, tmp_path):
    results = lab.calibrate(sharp, questions[:30], methods="temperature", examples=4, draws=1, out=tmp_path)
    asked, losses = stored(results, "labelled"), []
    texts = np.array(asked.table["question"].to_pylist())
    for own in (texts == text for text in set(texts)):
        others = fit("temperature", asked.letter_logprobs[~own], answers=asked.answers[~own])
        losses.append(-others.logprobs(asked.letter_logprobs[own])[:, asked.answers[own][0]].mean())
    validation = results.rows[1]["cross_validation"]
    assert (validation["questions"], validation["nll"]) == (4, pytest.approx(np.mean(losses)))
    assert "has the least cross-validated NLL, but its gain is within noise" in said(results)


def test_one_method_is_recommended_however_the_rows_were_added(fitted, tmp_path):
    run = shutil.copytree(fitted.out, tmp_path / "run")
    assert by_method(lab.refit(run, "constant"))["constant"]["recommended"]
    assert sum(row["recommended"] for row in lab.write_report(run).rows) == 1


def test_labelled_questions_are_prompted_as_in_use_and_overlap_nothing(tiny_model, tmp_path):
    scored, shown, own = made_up(6), made_up(2, 10), made_up(8, 20)
    task = {"questions": str(written(tmp_path / "q.jsonl", scored)), "topic": "signs", "instruction": "Pick."}
    (tmp_path / "t.yaml").write_text(
        json.dumps(task | {"demonstrations": str(written(tmp_path / "d.jsonl", shown))})
    )
    labelled = pd.DataFrame([*scored[:3], *shown, *own, own[0]])
    options = {"shots": 2, "style": "chat", "methods": "temperature", "out": tmp_path / "run"}
    results = lab.calibrate(tiny_model, tmp_path / "t.yaml", labelled=labelled, **options)
    task |= {"questions": str(written(tmp_path / "own.jsonl", own)), "demonstrations": "d.jsonl"}
    (tmp_path / "own.yaml").write_text(json.dumps(task))
    in_use = lab.evaluate(tiny_model, tmp_path / "own.yaml", shots=2, style="chat", out=tmp_path / "eval")
    expected = lab.Predictions.load(in_use.out / in_use.rows[0]["predictions"]).table["prompt"]
    assert stored(results, "labelled").table["prompt"].to_pylist() == expected.to_pylist()
    assert results.rows[0]["n"] == 6


def test_a_tasks_own_splits_serve_as_labelled_questions(tiny_model, tmp_path):
    files = {"questions": made_up(6), "demonstrations": made_up(9, 10), "train": made_up(7, 30) + made_up(6)}
    task = {key: str(written(tmp_path / f"{key}.jsonl", each)) for key, each in files.items()}
    (tmp_path / "t.yaml").write_text(json.dumps(task))
    options = {"shots": 1, "methods": "temperature", "out": tmp_path / "run"}
    for split, count in [("train", 7), ("validation", 8)]:
        results = lab.calibrate(tiny_model, tmp_path / "t.yaml", labelled=split, **options)
        fitted_on = lab.Calibrator.load(calibrator_of(results, "temperature")).fitted_on
        assert (fitted_on.labelled, fitted_on.predictions) == (split, count)


def test_the_base_takes_its_demonstrations_from_the_labelled_questions(tiny_model, byte_level, tmp_path):
    tripled = scaled_model(tmp_path / "tripled", byte_level, PLANTED)
    results = lab.calibrate(
        tripled, made_up(6), base=tiny_model, labelled=made_up(25, 10), out=tmp_path / "run"
    )
    rows = by_method(results)
    assert list(rows) == ["none", "temperature", "constant", "kde", "base-kl", "daca", "undo"]
    assert (rows["undo"]["n"], rows["undo"]["temperature"]) == (6, pytest.approx(PLANTED, rel=1e-3))
    assert stored(results, "base_matched").table["shots_used"].to_pylist() == [5] * 20


def test_each_subject_is_fitted_on_its_own_labelled_questions(sharp, questions, tmp_path):
    asked = [each | {"subject": "xy"[number % 2]} for number, each in enumerate(questions[:90])]
    options = {"per_subject": True, "methods": "temperature", "out": tmp_path}
    results = lab.calibrate(sharp, asked[:10], labelled=asked[10:], **options)
    labelled = stored(results, "labelled")
    own = labelled.subjects == "y"
    expected = fit("temperature", labelled.letter_logprobs[own], answers=labelled.answers[own])
    assert results.rows[1]["subjects"]["y"]["temperature"] == expected.temperature
    with pytest.raises(lab.LabError, match="no question of the subject 'y'"):
        lab.calibrate(sharp, asked[:10], labelled=asked[10::2], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"examples": 5}, "--examples belongs to the paper's protocol"),
        ({"orders": 6}, "--orders belongs"),
        ({"draws": 2}, "--draws belongs"),
        ({"labelled": None, "coverage": 0.9}, "Give some with --labelled"),
        ({"labelled": None, "max_error": 0.1}, "Give some with --labelled"),
        ({"coverage": 90}, "less than 1"),
        ({"max_error": 0}, "greater than 0"),
        ({"labelled": "train"}, "has no train split"),
        ({"labelled": "validation"}, "has no validation split"),
        ({"labelled": made_up(3)}, "every question is in questions"),
        ({"methods": "undo"}, "Name it with --base"),
        ({"adapter_scale": [0.5, 1]}, "Add --adapter"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(options, message, tiny_model, tmp_path):
    with pytest.raises(lab.LabError, match=message):
        lab.calibrate(
            tiny_model, made_up(3), **{"labelled": made_up(3, 10), "out": tmp_path / "run"} | options
        )
    assert not (tmp_path / "run").exists()


def test_undo_matches_the_starting_model_on_the_prompts_of_eval(tiny_model, adapter, tmp_path):
    asked, prompt = made_up(12), {"shots": 2, "style": "chat"}
    logits = []
    for name, more in [("start", {}), ("tuned", {"adapter": adapter})]:
        scored = lab.evaluate(tiny_model, asked, out=tmp_path / name, **prompt, **more)
        logits.append(lab.Predictions.load(scored.out / scored.rows[0]["predictions"]).letter_logprobs)
    results = lab.calibrate(
        tiny_model, asked, adapter=adapter, methods="undo", out=tmp_path / "run", **prompt
    )
    assert results.rows[1]["temperature"] == fit("base-kl", logits[1], base_logits=logits[0]).temperature != 1
    assert "No method is recommended" in said(results)
    untouched = lab.calibrate(
        tiny_model, asked, base=tiny_model, methods="undo", out=tmp_path / "run", **prompt
    )
    assert untouched.rows[1]["temperature"] == 1


def test_undo_lends_the_chat_template_to_a_base_that_has_none(tiny_model, sentencepiece, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = None
    options = {"methods": "undo", "style": "chat", "unlabelled": made_up(5, 10), "out": tmp_path / "run"}
    results = lab.calibrate(
        tiny_model, made_up(4), base=scaled_model(tmp_path / "a", tokenizer, 0.5), **options
    )
    assert results.rows[1]["temperature"] == pytest.approx(2, rel=1e-3)
    assert stored(results, "start").table["prompt"] == stored(results, "tuned").table["prompt"]
    assert len(stored(results, "start")) == 5
    with pytest.raises(lab.LabError, match="Use --style plain"):
        lab.calibrate(tiny_model, made_up(4), base=save_model(tmp_path / "b", sentencepiece), **options)


def test_each_adapter_scale_gets_calibrators_that_remember_it(tiny_model, adapter, tmp_path):
    options = {"adapter": adapter, "labelled": made_up(20, 10), "methods": "undo", "out": tmp_path / "run"}
    results = lab.calibrate(tiny_model, made_up(8), adapter_scale=[0, 0.5, 1], **options)
    rows = {row["variant"]["adapter_scale"]: row for row in results.rows if row["method"] == "undo"}
    assert len({row["calibrator"] for row in results.rows}) == 6
    assert rows[0]["temperature"] == 1
    assert "adapter-scale" in results.figures[0].name
    assert "kept apart" not in said(results)
    assert lab.write_report(results.out).rows == results.rows
    for scale in (0, 1):
        answers = lab.predict(
            tiny_model, results.out / rows[scale]["calibrator"], made_up(8), adapter=adapter
        )
        assert answers.to_pandas()["confidence"].mean() == pytest.approx(rows[scale]["confidence"], abs=1e-5)
    half = results.out / rows[0.5]["calibrator"]
    answers = lab.predict(tiny_model, half, made_up(8), adapter=adapter).to_pandas()
    assert answers["confidence"].mean() == pytest.approx(rows[0.5]["confidence"], abs=1e-5)
    with pytest.raises(lab.LabError, match=r"at scale 0\.5"):
        lab.predict(tiny_model, half, made_up(8), adapter=adapter, adapter_scale=1)
    alone = lab.calibrate(tiny_model, made_up(8), adapter_scale=0.5, **options | {"out": tmp_path / "alone"})
    assert alone.rows[1]["temperature"] == rows[0.5]["temperature"]


def test_the_held_out_labels_set_the_decisions_and_fit_nothing(decided):
    labelled, calibrator = (
        stored(decided, "labelled"),
        lab.Calibrator.load(calibrator_of(decided, "temperature")),
    )
    fitting, held = np.array_split(np.random.default_rng(0).permutation(1500), 2)
    temperature = fit(
        "temperature", labelled.letter_logprobs[fitting], answers=labelled.answers[fitting]
    ).temperature
    assert calibrator.fits[""].temperature == pytest.approx(temperature)
    of_answers = softmax(labelled.letter_logprobs / temperature, axis=1)[held, labelled.answers[held]]
    assert calibrator.answer_sets.min_probability == pytest.approx(
        np.sort(of_answers)[74]
    )  # 751 * 0.1 = 75.1
    assert decided.rows[1]["cross_validation"]["questions"] == calibrator.threshold.questions == 750
    assert said(decided).count("hold only for questions like") == 1
    assert list((decided.out / "figures").glob("*risk-coverage.png"))
    assert lab.write_report(decided.out).rows == lab.refit(decided.out).rows == decided.rows


@pytest.mark.parametrize("method", ["temperature", "kde"])
def test_predict_decides_as_calibrate_measured(method, decided, sharp, questions):
    path, row = calibrator_of(decided, method), by_method(decided)[method]
    answers = lab.predict(sharp, path, questions[:200])
    for answer, question in zip(answers, questions, strict=False):
        assert len(answer["probabilities"]) == len(question["choices"])
        assert sum(answer["probabilities"]) == pytest.approx(1)
        assert answer["probabilities"]["ABCD".index(answer["answer"])] == pytest.approx(answer["confidence"])
    frame = answers.to_pandas().assign(right=[question["answer"] for question in questions[:200]])
    kept = frame[~frame["abstain"]]
    found = {
        "coverage": np.mean([each.right in each.answer_set for each in frame.itertuples()]),
        "set_size": frame["answer_set"].map(len).mean(),
        "answered": len(kept) / 200,
        "error_when_answered": (kept["answer"] != kept["right"]).mean(),
    }
    assert found == pytest.approx({key: row[key] for key in found})
    assert lab.Calibrator.load(path).measured.model_dump(include=set(found)) == pytest.approx(found)
    assert 0 < found["answered"] < 1


def test_labels_that_support_no_decision_say_so_and_predict_abstains(sharp, questions, tmp_path):
    options = {"coverage": 0.95, "max_error": 0.01, "methods": "temperature", "out": tmp_path}
    results = lab.calibrate(sharp, questions[:10], labelled=questions[10:30], **options)
    assert "about 38 are needed" in said(results)
    assert "cannot support a threshold for any method" in said(results)
    (answer,) = lab.predict(sharp, calibrator_of(results, "temperature"), questions[1:2])
    assert (answer["answer_set"], answer["abstain"]) == (["A", "B", "C"], True)


@pytest.fixture
def scored_parts(monkeypatch):
    """Records the size of each part that is scored, in parts of four. The third is interrupted."""
    sizes, score = [], LocalScorer.score

    def counted(self, encoded, advance):
        sizes.append(len(encoded.items))
        if len(sizes) == 3:
            raise KeyboardInterrupt
        return score(self, encoded, advance)

    monkeypatch.setattr(LocalScorer, "questions_per_part", 4)
    monkeypatch.setattr(LocalScorer, "score", counted)
    return sizes


@pytest.mark.parametrize("changed", [None, "calibrator", "questions", "model"])
def test_predict_resumes_only_the_same_job(changed, decided, sharp, tiny_model, scored_parts, tmp_path):
    job = {"model": sharp, "calibrator": calibrator_of(decided, "temperature"), "questions": made_up(10)}
    with pytest.raises(KeyboardInterrupt):
        lab.predict(**job, out=tmp_path / "a.jsonl")
    assert not (tmp_path / "a.jsonl").exists()
    others = {"model": tiny_model, "calibrator": calibrator_of(decided, "kde"), "questions": made_up(10, 1)}
    job |= {changed: others[changed], "force": True} if changed else {}
    answers = lab.predict(**job, out=tmp_path / "a.jsonl")
    assert scored_parts[3:] == ([4, 4, 2] if changed else [2])
    assert answers == lab.predict(**job) == [json.loads(line) for line in (tmp_path / "a.jsonl").open()]
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_part_of_overlong_questions_abstains_and_earlier_answers_are_replaced(
    name, decided, sharp, monkeypatch, tmp_path
):
    monkeypatch.setattr(LocalScorer, "questions_per_part", 1)
    monkeypatch.setattr("alignment_lab.report.answers._ROWS_AT_ONCE", 1)
    asked = written(tmp_path / "q.jsonl", [*made_up(1), {"question": "Why? " * 900, "choices": ["a", "b"]}])
    arguments = ["predict", "--model", sharp, "--calibrator", calibrator_of(decided, "temperature")]
    for _ in range(2):
        done = CliRunner().invoke(
            app, list(map(str, [*arguments, "--questions", asked, "--out", tmp_path / name]))
        )
        assert done.exit_code == 0
    with (tmp_path / name).open(encoding="utf-8-sig", newline="") as file:
        short, overlong = csv.DictReader(file) if name == "a.csv" else map(json.loads, file)
    assert sum(json.loads(str(short["probabilities"]))) == pytest.approx(1)
    assert (overlong["answer"] or None, str(overlong["abstain"])) == (None, "True")
