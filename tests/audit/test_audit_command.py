"""The command as a user meets it: the page's own commands, the exit code, and wandb."""

import json
import re
import runpy
import shlex
import sys

import pytest
from fine_tunes import load, random_adapter, save_checkpoint, sharpened, write_exam
from parts import ROOT
from typer.testing import CliRunner

import alignment_lab as lab
from alignment_lab.cli import app

pytestmark = pytest.mark.slow


def run(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def suggested(output):
    return [
        shlex.split(line)[1:] for line in re.findall(r"^  (?:alignment-lab|python) .*", output, re.MULTILINE)
    ]


def test_the_pages_commands_lead_from_a_trl_script_to_a_verdict(tiny_model, tmp_path, monkeypatch):
    page = (ROOT / "docs/audit.md").read_text().replace("HuggingFaceTB/SmolLM2-1.7B", str(tiny_model))
    blocks = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    commands = [shlex.split(line) for block in blocks for line in block.replace("\\\n", "").splitlines()]
    (script,) = (words[1:] for words in commands if words[0] == "python")
    audits = [words[1:] for words in commands if words[0] == "alignment-lab"]

    (tmp_path / "dolly").mkdir()
    rows = ({"prompt": f"Count from {n}.", "completion": f"{n} {n + 1}"} for n in range(64))
    (tmp_path / "dolly/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for split in ("test", "dev"):
        (tmp_path / "mmlu" / split).mkdir(parents=True)
        lines = (f"What is {split} {n}?,a{n},b,c,d,{'ABCD'[n % 4]}\n" for n in range(12))
        (tmp_path / "mmlu" / split / f"anatomy_{split}.csv").write_text("".join(lines))
    write_exam(tmp_path / "new.csv", answers=False)
    monkeypatch.setattr(sys, "argv", script)
    runpy.run_path(str(ROOT / script[0]), run_name="__main__")

    first, *others = (run(*words) for words in audits)
    assert [each.exit_code for each in (first, *others)] == [0] * len(audits)
    assert re.findall(r"^(\d+) +12 ", first.stdout, re.MULTILINE) == ["0", "8", "16", "24", "32"]
    figures = re.findall(r"Figure: (.*)", first.stdout)
    assert len(figures) == 2 and all((tmp_path / each).read_bytes()[1:4] == b"PNG" for each in figures)
    scope = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], scope)
    assert not scope["audit"].failed


@pytest.mark.usefixtures("no_drawing")
@pytest.mark.parametrize("answers", [True, False], ids=["answers", "no answers"])
def test_the_suggested_commands_run_as_they_are_printed(answers, tiny_model, tmp_path, monkeypatch):
    folder = tmp_path / "it's $mine"
    save_checkpoint(sharpened(tiny_model, 4), folder, 2)
    questions = write_exam(tmp_path / "my exam.csv", 40, answers)
    copy_tokenizer, *commands = suggested(
        run("audit", folder, "--base", tiny_model, "--task", questions, "--limit", 30).stdout
    )
    _, code, *arguments = copy_tokenizer
    monkeypatch.setattr(sys, "argv", ["-c", *arguments])
    exec(code, {})
    assert commands[0][0] == "calibrate" and commands[-1][-1] == "--locate"
    outputs = [run(*words, "--json") for words in commands]
    assert [each.exit_code for each in outputs] == [0] * len(commands)
    (undone,) = (row for row in json.loads(outputs[0].stdout) if row["method"] == "undo")
    assert undone["temperature"] == pytest.approx(4, abs=0.01)
    assert any("reverted" in row for row in json.loads(outputs[-1].stdout))
    assert len(list(tmp_path.glob("runs/audit-*"))) == 1


@pytest.mark.usefixtures("no_drawing")
def test_a_rise_that_is_shown_to_exceed_the_limit_has_an_exit_code_of_its_own(tiny_model, exam, tmp_path):
    save_checkpoint(random_adapter(load(tiny_model)), tmp_path / "tuned", 2)
    low = lab.audit("tuned", exam).rows[-1]["overconfidence_change_low"]
    passed, failed = (
        run("audit", "tuned", "--task", exam, "--json", "--fail-above", low + by) for by in (0.01, -0.01)
    )
    assert (passed.exit_code, failed.exit_code) == (0, 3)
    assert json.loads(failed.stdout) == json.loads(passed.stdout) and "Failed: exam" in failed.stderr


def test_options_that_would_have_no_effect_are_refused(tiny_model):
    for option in ("--adapter", "--adapter-scale", "--endpoint"):
        assert run("audit", tiny_model, option, "1").exit_code == 2
    for keywords in ({"locate_limit": 5}, {"fail_above": float("nan")}, {"limit": 0}):
        with pytest.raises(lab.LabError, match=next(iter(keywords)).replace("_", ".")):
            lab.audit(tiny_model, base=tiny_model, **keywords)
