import csv
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from fine_tunes import random_adapter
from parts import plain_scores, save_model, tiny_network
from peft import LoraConfig, get_peft_model
from scipy.special import softmax
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner
from user_files import quiz

import alignment_lab as lab
from alignment_lab.calibration import METHODS
from alignment_lab.cli import app
from alignment_lab.eval.metrics import ece

pytestmark = pytest.mark.slow

PLANTED = 3.0
QUICK = {"examples": 3, "draws": 2, "limit": 20}


@pytest.fixture(scope="module")
def sharpened(tmp_path_factory, byte_level):
    """The tiny model with every logit three times as large."""
    folder, network = tmp_path_factory.mktemp("sharpened"), tiny_network()
    network.lm_head.weight.data *= PLANTED
    network.save_pretrained(folder)
    byte_level.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def calibrated(sharpened, tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("calibrated")
    return lab.calibrate(sharpened, "general_knowledge", base=tiny_model, out=out, draws=1, limit=30, shots=1)


def by_method(results):
    return {row["method"]: row for row in results.rows}


def stored(results, kind):
    (case,) = json.loads((results.out / "calibration.json").read_text())["cases"]
    names = case[kind] if isinstance(case[kind], list) else [case[kind]]
    return [lab.Predictions.load(results.out / name).table.to_pylist() for name in names]


def write_questions(path, questions):
    path.write_text("".join(json.dumps(question) + "\n" for question in questions))
    return path


def sums(count, start=0, **more):
    return [
        {"question": f"{n} + 1?", "choices": ["one", "two", "six"], **more}
        for n in range(start, start + count)
    ]


def test_matching_the_base_recovers_the_temperature_planted_in_a_model(calibrated):
    rows = by_method(calibrated)
    assert list(rows) == [name for name, method in METHODS.items() if method.default]
    assert [rows[name]["temperature"] for name in ("none", "constant", "kde")] == [1, 2.5, None]
    assert [rows[name]["temperature"] for name in ("base-kl", "daca")] == pytest.approx(
        [PLANTED] * 2, rel=1e-3
    )
    assert len({row["accuracy"] for row in rows.values()}) == 1


def test_the_figures_follow_from_the_stored_predictions(calibrated):
    ((*scored,),) = stored(calibrated, "scored")
    logits = np.array([each["letter_logprobs"] for each in scored])
    correct = logits.argmax(axis=1) == [each["answer"] for each in scored]
    rows = by_method(calibrated)
    assert rows["none"]["confidence"] == pytest.approx(np.exp(logits).max(axis=1).mean())
    for row in (row for row in rows.values() if row["temperature"]):
        confidence = softmax(logits / row["temperature"], axis=1).max(axis=1)
        assert row["ece_normalized"] == pytest.approx(ece(confidence, correct))
        assert row["ece_change"] == pytest.approx(row["ece_normalized"] - rows["none"]["ece_normalized"])


def test_five_examples_are_read_in_every_order_and_are_never_scored(calibrated, sharpened, byte_level):
    (labelled,), (of_base,), (scored,) = (
        stored(calibrated, kind) for kind in ("labelled", "base_matched", "scored")
    )
    assert (len({each["prompt"] for each in labelled}), len(of_base)) == (325, 120)
    assert {each["prompt"] for each in of_base} == {
        each["prompt"] for each in labelled if each["shots_used"] == 4
    }
    assert len({each["question"] for each in labelled}) == 5
    assert {each["question"] for each in labelled}.isdisjoint(each["question"] for each in scored)
    used = {
        name: lab.Calibrator.load(calibrated.out / row["calibrator"])
        for name, row in by_method(calibrated).items()
    }
    assert [used[name].fitted_on.predictions for name in ("temperature", "kde", "base-kl")] == [
        325,
        325,
        120,
    ]
    network = AutoModelForCausalLM.from_pretrained(sharpened)
    for each in labelled[::40]:
        assert each["letter_logprobs"] == pytest.approx(
            plain_scores(network, byte_level, each["prompt"], 4)[1], abs=1e-4
        )


def test_the_table_shows_every_method_and_says_that_the_base_is_guessing(calibrated):
    table = calibrated.table()
    assert max(map(len, table.splitlines())) <= 80
    text, row = " ".join(table.split()), by_method(calibrated)["base-kl"]
    low, high = row["intervals"]["ece"]
    assert (
        f"base-kl 3.00 {row['accuracy']:.3f} {row['confidence']:.3f} {row['ece']:.3f} {low:.3f}-{high:.3f}"
        in text
    )
    assert "none, raw" in text
    assert "base model (5-shot) is near chance" in text
    assert "base model (5-shot) is badly calibrated" in text


def test_refitting_a_moved_run_gives_the_same_rows_without_torch(calibrated, tmp_path):
    moved = shutil.copytree(calibrated.out, tmp_path / "moved")
    command = [sys.executable, "-X", "importtime", "-m", "alignment_lab", "refit", moved, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == calibrated.rows
    assert " torch\n" not in done.stderr


def test_a_base_with_another_tokenizer_serves_a_chat_model_and_draws_give_a_spread(
    tiny_model, sentencepiece, tmp_path
):
    base = save_model(tmp_path / "base", sentencepiece)
    results = lab.calibrate(
        tiny_model, "word_picking", base=base, style="chat", out=tmp_path / "run", **QUICK
    )
    row = by_method(results)["base-kl"]
    assert row["spread"]["ece"] == pytest.approx(np.std([each["ece"] for each in row["draws"]], ddof=1))
    first, second = ({each["question"] for each in draw} for draw in stored(results, "labelled"))
    assert first.isdisjoint(second)
    assert "[INST]" not in stored(results, "base_matched")[0][0]["prompt"]


def test_unlabelled_questions_fit_the_base_methods_and_exclude_the_scored_ones(
    sharpened, tiny_model, tmp_path
):
    task = write_questions(tmp_path / "task.jsonl", sums(20, answer="B"))
    own = write_questions(tmp_path / "own.jsonl", sums(40, start=10))
    options = {"base": tiny_model, "unlabelled": own, "methods": "base-kl", "out": tmp_path / "run", **QUICK}
    results = lab.calibrate(sharpened, task, **options)
    of_base = stored(results, "base_matched")
    assert [each["question"] for each in of_base[0]] == [f"{n} + 1?" for n in range(20, 50)]
    assert {each["shots_used"] for each in of_base[0]} == {3}
    assert of_base[0][0]["prompt"] != of_base[1][0]["prompt"]
    assert results.rows[0]["n"] == 14
    with pytest.raises(lab.LabError, match="did not score what kde needs"):
        lab.refit(results.out, "kde")
    alike = lab.calibrate(sharpened, task, base_shots=0, **options)
    assert by_method(alike)["base-kl"]["temperature"] == pytest.approx(PLANTED, rel=1e-3)


def test_per_subject_each_subject_is_fitted_on_its_own_examples(sharpened, tiny_model, tmp_path):
    options = {"base": tiny_model, "per_subject": True, "out": tmp_path / "run", **QUICK | {"draws": 1}}
    results = lab.calibrate(sharpened, "general_knowledge", **options)
    row = by_method(results)["temperature"]
    path = results.out / row["calibrator"]
    calibrator = lab.Calibrator.load(path)
    assert len(calibrator.fits) == 10
    assert all(subject in name for subject, names in calibrator.fitted_on.examples.items() for name in names)
    assert row["subjects"]["music"]["temperature"] == calibrator.fits["music"].temperature
    with pytest.raises(lab.LabError, match=r"no fit for the subject 'musik'\. Did you mean 'music'"):
        lab.predict(sharpened, path, write_questions(tmp_path / "q.jsonl", sums(1, subject="musik")))


def test_the_examples_come_from_the_subjects_that_are_scored(tiny_model, tmp_path):
    results = lab.calibrate(
        tiny_model, "general_knowledge", subjects="music", out=tmp_path, **QUICK | {"draws": 1}
    )
    (examples,) = lab.Calibrator.load(
        tmp_path / by_method(results)["kde"]["calibrator"]
    ).fitted_on.examples.values()
    assert [name.split("/")[1] for name in examples] == ["music"] * 3


def test_an_adapter_that_changes_the_weights_under_it_does_not_spoil_the_base(tiny_model, tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights="pissa")
    get_peft_model(tiny_network(), config).save_pretrained(tmp_path / "adapter")
    options = {"adapter": tmp_path / "adapter", "methods": "base-kl", "out": tmp_path / "run", **QUICK}
    # Untrained, the adapter gives back just what it took out of the weights.
    assert lab.calibrate(tiny_model, "word_picking", **options).rows[1]["temperature"] == pytest.approx(
        1, rel=1e-3
    )


def test_fitting_prompts_that_lose_their_demonstrations_are_reported(tiny_model, tmp_path):
    results = lab.calibrate(tiny_model, "word_picking", methods="kde", max_length=100, out=tmp_path, **QUICK)
    assert "kde: in 2 of 2 fits, prompts were too long" in " ".join(results.table().split())


def test_a_studys_adapter_is_calibrated_against_its_base_by_recipe_or_by_name(small, tiny_model, tmp_path):
    arguments = [
        "calibrate",
        "quickstart",
        *small,
        "eval.tasks=word_picking",
        "--out",
        str(tmp_path / "study"),
    ]
    rows = json.loads(
        CliRunner().invoke(app, [*arguments, "--examples", "3", "--draws", "1", "--json"]).stdout
    )
    assert {(row["scheme"], row["step"], row["n"]) for row in rows} == {("sft-choice", 3, 12)}
    adapter = tmp_path / "study/adapters/sft-choice/seed-0/step-0003"
    named = lab.calibrate(
        adapter, "word_picking", base=tiny_model, examples=3, draws=1, limit=12, out=tmp_path / "run"
    )
    assert named.rows == rows
    assert by_method(named)["base-kl"]["temperature"] != pytest.approx(1, abs=1e-3)


def test_a_studys_scores_are_not_computed_again_for_its_calibration(sharpened, tiny_model, tmp_path, capsys):
    recipe = tmp_path / "pair.yaml"
    stages = {"pre-trained": str(tiny_model), "aligned": str(sharpened)}
    asked = {"tasks": ["word_picking"], "limit": 11}
    recipe.write_text(json.dumps({"schemes": [], "models": {"tiny": stages}, "eval": asked}))
    options = {"examples": 2, "draws": 1, "base_shots": 0}
    lab.study(recipe, out=tmp_path / "studied")
    capsys.readouterr()
    borrowed = lab.calibrate_recipe(recipe, out=tmp_path / "studied", **options)
    scored = re.findall(r"scoring (\d+) questions in", capsys.readouterr().err)
    assert scored == ["2", "4"]  # the orders of two examples, and for the aligned model their heads too
    assert borrowed.rows == lab.calibrate_recipe(recipe, out=tmp_path / "alone", **options).rows


@pytest.mark.parametrize("method", ["base-kl", "kde"])
def test_predict_gives_the_confidences_that_calibrate_measured(method, calibrated, sharpened, tmp_path):
    (scored,), row = stored(calibrated, "scored"), by_method(calibrated)[method]
    questions = [
        {"question": q["question"], "choices": q["options"], "subject": q["subject"]} for q in scored
    ]
    path = write_questions(tmp_path / "q.jsonl", questions)
    answers = lab.predict(sharpened, calibrated.out / row["calibrator"], path, out=tmp_path / "a.jsonl")
    assert [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()] == answers
    assert np.mean([each["confidence"] for each in answers]) == pytest.approx(row["confidence"], abs=1e-4)
    assert [each["option"] for each in answers] == [
        q["options"][np.argmax(q["letter_logprobs"])] for q in scored
    ]


def test_predicts_csv_keeps_text_as_text_and_a_row_for_an_overlong_question(calibrated, sharpened, tmp_path):
    questions = [{"question": text, "choices": ["-1", "+1"]} for text in ("=1+1", "Why? " * 900, "Café;=2")]
    arguments = [
        "predict",
        "--model",
        sharpened,
        "--calibrator",
        calibrated.out / calibrated.rows[1]["calibrator"],
    ]
    arguments += [
        "--questions",
        write_questions(tmp_path / "q.jsonl", questions),
        "--out",
        tmp_path / "a.csv",
    ]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        formula, overlong, accented = csv.DictReader(file)
    assert (formula["question"], accented["question"]) == ("'=1+1", "Café;=2")
    assert formula["option"] in ("'-1", "'+1")
    assert (overlong["answer"], overlong["confidence"]) == ("", "")


def test_another_model_or_setting_is_refused_unless_forced(calibrated, sharpened, tiny_model, tmp_path):
    path = calibrated.out / calibrated.rows[1]["calibrator"]
    questions = write_questions(tmp_path / "q.jsonl", sums(2))
    for model, options, named in [
        (tiny_model, {}, "weights"),
        (sharpened, {"format": "bare"}, "format: fitted for paren, given bare"),
        (sharpened, {"shots": 0}, "shots"),
        (sharpened, {"precision": "bf16"}, "precision"),
    ]:
        with pytest.raises(lab.LabError, match=f"(?s){named}.*--force"):
            lab.predict(model, path, questions, **options)
        assert len(lab.predict(model, path, questions, force=True, **options)) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "later alignment-lab"),
        ({"fits": {"": {"temperature": -1}}}, "greater than 0"),
    ],
)
def test_a_calibrator_that_cannot_be_right_is_refused(change, message, calibrated, tmp_path):
    content = json.loads((calibrated.out / calibrated.rows[1]["calibrator"]).read_text())
    (tmp_path / "c.json").write_text(json.dumps(content | change))
    with pytest.raises(lab.LabError, match=message):
        lab.Calibrator.load(tmp_path / "c.json")


def test_a_peft_model_in_memory_is_not_its_own_base(tiny_model, byte_level, tmp_path):
    start = AutoModelForCausalLM.from_pretrained(tiny_model)
    lora = LoraConfig(target_modules=["v_proj", "down_proj"], lora_alpha=64, init_lora_weights=False)
    tuned = get_peft_model(start, lora)
    tuned.save_pretrained(tmp_path / "adapter")
    options = {"task": "general_knowledge", "methods": "undo", "limit": 20}
    in_memory = lab.calibrate(tuned, tokenizer=byte_level, base=tiny_model, out=tmp_path / "a", **options)
    saved = lab.calibrate(tiny_model, adapter=tmp_path / "adapter", out=tmp_path / "b", **options)
    expected = by_method(saved)["undo"]["temperature"]
    assert expected != pytest.approx(1, abs=0.01)
    assert by_method(in_memory)["undo"]["temperature"] == pytest.approx(expected, rel=1e-3)
    with pytest.raises(lab.LabError, match="base is part of model"):
        lab.calibrate(tuned, tokenizer=byte_level, base=start, out=tmp_path / "c", **options)


def test_two_calibrations_in_one_directory_take_turns(sharpened, tiny_model, tmp_path):
    shared = ["--task", "general_knowledge", "--limit", "20", "--draws", "1", "--out", tmp_path]
    jobs = [
        subprocess.Popen([sys.executable, "-m", "alignment_lab", "calibrate", "--model", model, *shared])
        for model in (sharpened, tiny_model)
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    named = []
    for folder in (tmp_path, tmp_path / "earlier" / "1"):
        (case,) = json.loads((folder / "calibration.json").read_text())["cases"]
        models = {lab.Calibrator.load(path).meant_for.model for path in folder.glob("calibrators/*")}
        models |= {row["model"] for row in json.loads((folder / "results.json").read_text())}
        assert models == {case["meant_for"]["model"]}
        named += models
    assert sorted(named) == sorted(map(str, (sharpened, tiny_model)))


def test_predict_says_which_prompts_lost_their_demonstrations(calibrated, sharpened, capsys):
    questions = [{"question": "Why? " * count, "choices": ["yes", "no"]} for count in range(1, 200, 4)]
    calibrator = calibrated.out / by_method(calibrated)["base-kl"]["calibrator"]
    answers = lab.predict(sharpened, calibrator, questions, max_length=300)
    shots = [answer["shots_used"] for answer in answers]
    assert list(dict.fromkeys(shots)) == [1, 0, None]
    assert f"{shots.count(0)} prompts were too long and lost demonstrations" in capsys.readouterr().err


def test_a_calibrator_that_was_moved_away_is_made_again_by_refit(calibrated, tmp_path):
    run = shutil.copytree(calibrated.out, tmp_path / "run")
    (run / by_method(calibrated)["base-kl"]["calibrator"]).unlink()
    with pytest.raises(lab.LabError, match=r"is missing.*alignment-lab refit"):
        lab.compare(run)
    assert lab.refit(run).rows == calibrated.rows


@pytest.mark.parametrize("emptied", ["cases", "methods", "examples", "base_matched"])
def test_a_calibration_with_an_emptied_list_is_called_damaged(emptied, calibrated, tmp_path):
    path = shutil.copytree(calibrated.out, tmp_path / "run") / "calibration.json"
    content = json.loads(path.read_text())
    (content if emptied in content else content["cases"][0])[emptied] = []
    path.write_text(json.dumps(content))
    with pytest.raises(lab.LabError, match=r"calibration\.json is damaged"):
        lab.refit(path.parent)


def test_objects_in_place_of_paths_get_a_remedy(calibrated, tiny_model):
    with pytest.raises(lab.LabError, match=r"pass `\.out`"):
        lab.compare(calibrated)
    with pytest.raises(lab.LabError, match="adapter is a folder"):
        lab.evaluate(tiny_model, "general_knowledge", adapter=tiny_network())
    with pytest.raises(lab.LabError, match="word_picking: unknown key 'option'"):
        lab.calibrate(tiny_model, "word_picking", word_picking={"option": 3})


def test_tasks_whose_names_look_alike_in_a_file_name_keep_their_own_calibrators(tiny_model, in_tmp_path):
    tasks = [quiz("my set.csv"), quiz("my_set.csv", start=20)]
    results = lab.calibrate(tiny_model, tasks, methods="constant", out="run")
    fitted_for = [lab.Calibrator.load(results.out / row["calibrator"]).meant_for.task for row in results.rows]
    assert fitted_for == [row["task"] for row in results.rows] and len(set(fitted_for)) == 2


@pytest.mark.parametrize("pinned", ["revision", "base_revision"])
def test_an_adapter_is_matched_with_the_revision_of_the_base_that_it_sits_on(pinned, tmp_path, monkeypatch):
    class Opened(Exception):
        pass

    def open_base(base, aligned, *_):
        raise Opened(base.config.revision, aligned.config.revision)

    random_adapter(tiny_network()).save_pretrained(tmp_path / "adapter")
    monkeypatch.setattr("alignment_lab.commands.calibrate.open_scaled", lambda *_: [None])
    monkeypatch.setattr("alignment_lab.commands.calibrate._open_base", open_base)
    with pytest.raises(Opened) as found:
        lab.calibrate(
            tmp_path / "adapter",
            sums(12, answer="A"),
            base="org/base",
            out=tmp_path / "run",
            **{pinned: "v1"},
        )
    assert found.value.args == ("v1", "v1")
