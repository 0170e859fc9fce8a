import csv
import json
import re
import shlex

import numpy as np
import pytest
from parts import ROOT, plain_scores
from peft import AutoPeftModelForCausalLM
from scipy.special import softmax
from typer.testing import CliRunner

from alignment_lab.cli import app


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.mark.slow
def test_the_guides_commands_lead_from_a_file_to_calibrated_answers(
    tiny_model, byte_level, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    page = (ROOT / "docs/guide.md").read_text().replace("HuggingFaceTB/SmolLM2-135M", str(tiny_model))
    (tmp_path / "mine.yaml").write_text(*blocks(page, "yaml"))
    sums = "".join(f"{n} + 1?,{n + 1},{n + 2},{n},A\n" for n in range(100))
    (tmp_path / "exam.csv").write_text(blocks(page, "csv")[0] + sums)
    (tmp_path / "new.csv").write_text("question,A,B,C\n200 + 1?,201,202,200\n")
    commands = [shlex.split(block.replace("\\\n", "")) for block in blocks(page, "sh")]
    assert len(commands) == 4
    for _, *arguments in commands:
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    with (tmp_path / "answers.csv").open(encoding="utf-8-sig") as file:
        (answer,) = csv.DictReader(file)

    # The same answer by hand, from PEFT's forward pass and the calibrator's temperature.
    (calibrator,) = tmp_path.glob("runs/mine/calibration/sft-mixed/calibrators/*base-kl.json")
    temperature = json.loads(calibrator.read_text())["fits"][""]["temperature"]
    tuned = AutoPeftModelForCausalLM.from_pretrained("runs/mine/adapters/sft-mixed/seed-0/step-0016")
    prompt = "The following are multiple choice questions (with answers).\n\n"
    prompt += "Question: 200 + 1?\n(A) 201\n(B) 202\n(C) 200\nAnswer:"
    probs = softmax(np.array(plain_scores(tuned, byte_level, prompt, 3)[1]) / temperature)
    assert temperature != pytest.approx(1, abs=1e-3)
    assert (answer["answer"], answer["option"]) == (
        "ABC"[probs.argmax()],
        ["201", "202", "200"][probs.argmax()],
    )
    assert float(answer["confidence"]) == pytest.approx(probs.max(), abs=1e-5)
