"""The guide's commands run, one after another."""

import csv
import json
import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from gguf_writer import write_gguf
from llama_server import PROGRAM, llama_server
from model_server import serving
from parts import ROOT, plain_scores, tiny_network
from peft import AutoPeftModelForCausalLM
from scipy.special import softmax
from typer.testing import CliRunner

from alignment_lab.cli import app


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def save_answering_llama(folder, tokenizer):
    """One constant feature leads the head to the letters, so that a server lists them."""
    network = tiny_network("llama", len(tokenizer))
    network.model.embed_tokens.weight.data[:, 0] = 8
    network.lm_head.weight.data[:, 0] = 0
    network.lm_head.weight.data[tokenizer.convert_tokens_to_ids(["Ġ(", *"ABCD"]), 0] = 2
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def run(commands, stack):
    """The tests' own writer stands in for llama.cpp's converter, and the server gets a free port."""
    url = None
    for program, *arguments in commands:
        if program == "python":
            write_gguf(Path(arguments[1]), arguments[-1])
        elif program == "llama-server" and PROGRAM:
            url = stack.enter_context(llama_server(Path("server.log"), *arguments[:-2]))
        elif program == "llama-server":
            url = stack.enter_context(serving("calibrated", name="calibrated")).url
        else:
            arguments = [url if each.startswith("http://") else each for each in arguments]
            assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0


@pytest.mark.slow
def test_the_guides_commands_lead_from_a_file_to_a_served_calibrated_answer(
    byte_level, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "disabled")
    model = save_answering_llama(tmp_path / "model", byte_level)
    page = (ROOT / "docs/guide.md").read_text().replace("HuggingFaceTB/SmolLM2-135M", str(model))
    Path("mine.yaml").write_text(*blocks(page, "yaml"))
    sums = [f"{n} + 1?,{n + 1},{n + 2},{n},{'ABC'[n % 3]}\n" for n in range(160)]
    Path("exam.csv").write_text(blocks(page, "csv")[0] + "".join(sums[:100]))
    Path("solved.csv").write_text("question,A,B,C,answer\n" + "".join(sums[100:]))
    Path("new.csv").write_text("question,A,B,C\n200 + 1?,201,202,200\n")
    commands = [shlex.split(block.replace("\\\n", "")) for block in blocks(page, "sh")]
    steps = [words[1] for words in commands if words[0] == "alignment-lab"]
    assert steps == ["study", "study", "audit", "calibrate", "predict", "export", "predict"]
    with ExitStack() as stack:
        run(commands, stack)

    # The same answer by hand, from PEFT's forward pass and the calibrator's temperature.
    (calibrator,) = tmp_path.glob("runs/repair/calibrators/*temperature.json")
    temperature = json.loads(calibrator.read_text())["fits"][""]["temperature"]
    tuned = AutoPeftModelForCausalLM.from_pretrained("runs/mine/adapters/sft-mixed/seed-0/step-0016")
    prompt = "The following are multiple choice questions (with answers).\n\n"
    prompt += "Question: 200 + 1?\n(A) 201\n(B) 202\n(C) 200\nAnswer:"
    probs = softmax(np.array(plain_scores(tuned, byte_level, prompt, 3)[1]) / temperature)
    assert temperature != pytest.approx(1, abs=1e-3)
    for name, tolerance in [("answers.csv", 1e-5), ("served.csv", 1e-4)]:
        with Path(name).open(encoding="utf-8-sig") as file:
            (answer,) = csv.DictReader(file)
        assert answer["answer"] == "ABC"[probs.argmax()]
        assert answer["option"] == ["201", "202", "200"][probs.argmax()]
        assert float(answer["confidence"]) == pytest.approx(probs.max(), abs=tolerance)
