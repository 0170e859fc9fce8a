"""The Python functions take models and questions in memory, and mirror the command line."""

import gzip
import inspect
import json
import shlex
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from parts import tiny_network
from transformers import AutoTokenizer
from typer.main import get_command
from typer.testing import CliRunner
from user_files import quiz, sums, write

import alignment_lab as lab
from alignment_lab.cli import app
from alignment_lab.eval.task_loader import TaskLoader

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]
METRICS = ("n", "accuracy", "confidence", "nll", "format_prob")


def metrics(results):
    return [row[key] for row in results.rows for key in METRICS]


@pytest.mark.parametrize("table", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_a_model_and_questions_in_memory_score_as_their_files_do(table, tiny_model, byte_level):
    model = tiny_network().train()
    in_memory = lab.evaluate(model, table(sums(12)), tokenizer=byte_level)
    assert metrics(in_memory) == pytest.approx(metrics(lab.evaluate(tiny_model, quiz())))
    assert model.training
    assert in_memory.to_pandas()["nll"].tolist() == [in_memory.rows[0]["nll"]]


def test_a_model_that_has_changed_in_memory_is_scored_again(byte_level):
    model = tiny_network()
    before = lab.evaluate(model, sums(6), tokenizer=byte_level, out="run")
    model.lm_head.weight.data *= 2
    assert metrics(lab.evaluate(model, sums(6), tokenizer=byte_level, out="run")) != metrics(before)


def test_models_in_memory_are_calibrated_and_predict(byte_level):
    base, sharpened = tiny_network(), tiny_network()
    sharpened.lm_head.weight.data *= 3
    options = {"tokenizer": byte_level, "methods": ["base-kl", "isotonic"], "examples": 3, "draws": 1}
    results = lab.calibrate(sharpened, pd.DataFrame(sums(20)), base=base, **options)
    rows = {row["method"]: row for row in results.rows}
    assert rows["base-kl"]["temperature"] == pytest.approx(3, rel=1e-3)
    assert "isotonic" in results.table()
    assert rows["isotonic"]["intervals"]["ece_change"] is not None

    calibrator = lab.Calibrator.load(results.out / rows["base-kl"]["calibrator"])
    answers = lab.predict(sharpened, calibrator, sums(4, start=50), tokenizer=byte_level)
    of_base = lab.evaluate(base, sums(4, start=50), tokenizer=byte_level).rows[0]
    assert answers.to_pandas()["confidence"].mean() == pytest.approx(
        of_base["confidence_normalized"], abs=1e-3
    )


def test_options_that_would_not_apply_to_a_model_in_memory_are_refused(byte_level):
    with pytest.raises(lab.LabError, match="needs its tokenizer"):
        lab.evaluate(tiny_network(), sums(4))
    with pytest.raises(lab.LabError, match="tokenizer is for a model in memory"):
        lab.evaluate("some/model", sums(4), tokenizer=byte_level)
    with pytest.raises(lab.LabError, match="precision=bf16 does not apply"):
        lab.evaluate(tiny_network(), sums(4), tokenizer=byte_level, precision="bf16")


def test_predict_uses_the_instruction_and_refuses_another_chat_template(tiny_model):
    write(
        "task.yaml",
        f"questions: {quiz()}\ndemonstrations: {quiz('solved.csv', start=50)}\ninstruction: Add up.\n",
    )
    tiny_network().save_pretrained("model")
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.save_pretrained("model")
    results = lab.calibrate("model", "task.yaml", methods="constant", style="chat", shots=1)
    row = results.rows[1]
    answers = lab.predict("model", results.out / row["calibrator"], "quiz.csv")
    assert np.mean([each["confidence"] for each in answers]) == pytest.approx(row["confidence"], abs=1e-5)
    assert answers[0]["question"] == "0 + 1?"

    tokenizer.chat_template = "Be brief. " + tokenizer.chat_template
    tokenizer.save_pretrained("model")
    with pytest.raises(lab.LabError, match="chat template: fitted for"):
        lab.predict("model", results.out / row["calibrator"], "quiz.csv")


@pytest.mark.parametrize(
    ("command", "function"), [("eval", "evaluate"), ("calibrate",) * 2, ("predict",) * 2]
)
def test_every_option_of_a_command_is_a_typed_keyword_of_its_function(command, function):
    parameters = inspect.signature(getattr(lab, function)).parameters
    options = {each.name for each in get_command(app).commands[command].params}
    assert options - {"as_json", "recipe", "overrides", "scheme"} <= parameters.keys()
    assert all(
        each.annotation is not each.empty and each.kind is not each.VAR_KEYWORD
        for each in parameters.values()
    )


def test_the_recorded_command_repeats_the_call(tiny_model):
    first = lab.evaluate(
        tiny_model, [quiz("my quiz.csv")], shots=[0, 1], columns={"answer": "answer"}, limit=5
    )
    command = json.loads(Path(first.out, "run.json").read_text())["visits"][0]["command"]
    assert json.loads(CliRunner().invoke(app, [*shlex.split(command)[1:], "--json"]).stdout) == first.rows


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--limit 5 --limit 6", "--limit is given 2 times"),
        ("--model other", "--model is given 2 times"),
        ("--column question=a --column question=b", "--column question= is given 2 times"),
        ("--draws 99999999999", "draws is 99999999999"),
        ("--shots 99999999999", "shots is '99999999999'"),
        ("--token-budget 99999999999", "token_budget is 99999999999"),
    ],
)
def test_a_repeated_or_absurd_option_is_refused(arguments, message):
    done = CliRunner().invoke(app, f"eval --model m --task general_knowledge {arguments}".split())
    assert isinstance(done.exception, lab.LabError)
    assert message in str(done.exception)


@pytest.mark.parametrize(
    "arguments",
    ["--help", "study quickstart train.max_step=1", "eval --model m --task absent.csv", "where quickstart"],
)
def test_help_and_mistakes_need_neither_torch_nor_pandas(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "alignment_lab", *arguments.split()]
    imported = {
        line.rpartition("|")[2].strip()
        for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert "typer" in imported
    assert not imported & {"torch", "pandas", "matplotlib"}


def test_subjects_are_chosen_from_a_gzipped_file_too():
    rows = [question | {"subject": "xy"[n % 2]} for n, question in enumerate(sums(6))]
    Path("quiz.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    (task,) = TaskLoader.of("quiz.jsonl.gz", {"subjects": "x"}, "eval").tasks()
    assert [question.subject for question in task.questions] == ["x"] * 3


@pytest.mark.parametrize("options", [{"data": "nowhere"}, {"encoding": "cp1252"}, {"draws": 3, "shots": 0}])
def test_an_option_that_these_tasks_have_no_use_for_is_pointed_out(options, capsys):
    TaskLoader.of("word_picking", options, "eval").tasks()
    assert "not used." in capsys.readouterr().err


@pytest.mark.parametrize("task", [None, 3, [pd.DataFrame(sums(2))]])
def test_what_is_no_task_is_refused(task):
    with pytest.raises(lab.LabError, match="task must be a name"):
        lab.evaluate("some/model", task)
