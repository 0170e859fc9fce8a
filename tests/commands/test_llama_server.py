"""A real model, exported, converted to GGUF, and measured on llama.cpp's server."""

import json
import shutil

import numpy as np
import pytest
from gguf_writer import write_gguf
from llama_server import llama_server, needs_llama_server
from parts import ROOT
from scipy.special import softmax

import alignment_lab as lab

MODEL = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.slow
@needs_llama_server
def test_an_exported_smollm2_on_llama_server_equals_predict(tmp_path, in_tmp_path):
    lines = (ROOT / "eval/general_knowledge/test.jsonl").read_text().splitlines()
    questions = list(map(json.loads, lines[::50]))
    lab.calibrate(MODEL, questions, methods="constant", device="cpu", out="run")
    (calibrator,) = tmp_path.glob("run/calibrators/*constant.json")
    expected = [each["probabilities"] for each in lab.predict(MODEL, calibrator, questions, device="cpu")]
    write_gguf(lab.export(MODEL, calibrator, "exported").path, "model.gguf")

    too_long = {**questions[0], "id": "long", "question": "word " * 600}
    with llama_server(tmp_path / "log", "-m", "model.gguf", "--alias", "smol", "-c", 1024, "-np", 2) as url:
        (row,) = lab.evaluate("smol", [*questions, too_long], endpoint=url, samples="samples.jsonl").rows
        served = [lab.predict("smol", given, questions, endpoint=url) for given in ("exported", calibrator)]
    samples = map(json.loads, (tmp_path / "samples.jsonl").read_text().splitlines())
    found = [[softmax(sample["letter_logprobs"]) for sample in samples]]
    found += [[answer["probabilities"] for answer in answers] for answers in served]
    print("Largest difference:", np.abs(np.array(found) - expected).max())
    np.testing.assert_allclose(found, [expected] * 3, atol=0.005)
    assert (row["n"], row["n_skipped"], row["n_missing_letters"]) == (6, 1, 0)
    shutil.rmtree("exported")  # With the next file, a gigabyte that pytest would keep.
    (tmp_path / "model.gguf").unlink()
