"""Exports against `predict`, and against a plain forward pass in stock transformers."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from parts import plain_scores, save_model, tiny_network
from scipy.special import softmax
from scorers import trained
from transformers import AutoModelForCausalLM, AutoTokenizer

import alignment_lab as lab
from alignment_lab.calibration.methods import Kde, Temperature
from alignment_lab.exporting import exporter

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]

NEW = [{"question": "Which is a moon?", "options": ["Sun", "Mars", "Io"]}]
PROMPT = (
    "The following are multiple choice questions (with answers).\n\n"
    "Question: Which is a moon?\n(A) Sun\n(B) Mars\n(C) Io\nAnswer:"
)
TIED = {"tie_word_embeddings": True}
GPT2 = {"intermediate_size": ..., "num_key_value_heads": ...}
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": False}, {}),
    "tied llama": ("llama", TIED, {}),
    "qwen2": ("qwen2", TIED, {}),
    "qwen3": ("qwen3", {}, {}),
    "gemma3": ("gemma3_text", {"head_dim": 8}, {}),
    "gpt2": ("gpt2", GPT2, {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "soft cap": ("gemma2", {"head_dim": 8, "final_logit_softcapping": 2.0}, {}),
    "logit scale": ("cohere", {"logit_scale": 0.5}, {}),
    "head bias": ("phi", TIED, {}),
    "norm without weights": ("olmo", TIED, {}),
    "adapter on a tied head": ("llama", TIED, {"target_modules": ["q_proj", "lm_head"]}),
    "adapter on tied embeddings": ("llama", TIED, {"target_modules": ["q_proj", "embed_tokens"]}),
    "whole head saved": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "dora": ("llama", TIED, {"use_dora": True}),
}


def exam(count, start=0):
    return [
        {
            "question": f"What follows {n}?",
            "options": [f"n{n + 1}", f"n{n + 5}", f"n{n + 9}"],
            "answer": "ABC"[n % 3],
        }
        for n in range(start, start + count)
    ]


def calibrated(model, run="run", task=None, **options):
    """Return the file of a calibrator whose temperature is 2.5."""
    lab.calibrate(model, task or exam(8), methods="constant", out=run, **options)
    return next(Path(run).glob("calibrators/*constant.json")).resolve()


def predicted(model, calibrator=None, **options):
    return lab.predict(model, calibrator, NEW, **options)[0]["probabilities"]


def client(folder):
    (code,) = re.findall(r"```python\n(.*?)```\n", Path(folder, "README.md").read_text(), re.DOTALL)
    assert len(code.splitlines()) == 10 and "alignment_lab" not in code
    exec(code, names := {})
    return names["probabilities"](NEW[0]["question"], NEW[0]["options"])


@pytest.fixture(scope="module")
def tuned(tiny_model, tmp_path_factory):
    """An adapter of the tiny model, and a calibrator for it at half its strength, with decisions."""
    folder = tmp_path_factory.mktemp("private")
    trained(AutoModelForCausalLM.from_pretrained(tiny_model)).save_pretrained(folder / "adapter")
    (folder / "secret.jsonl").write_text("\n".join(map(json.dumps, exam(40, 100))))
    options = {"labelled": folder / "secret.jsonl", "coverage": 0.8, "max_error": 0.95, "adapter_scale": 0.5}
    return folder / "adapter", calibrated(tiny_model, folder / "run", adapter=folder / "adapter", **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", FAMILIES)
def test_an_export_equals_predict_in_stock_transformers(case, byte_level, tmp_path):
    family, config, lora = FAMILIES[case]
    network = tiny_network(family, len(byte_level), **config)
    for weight in network.parameters():  # Norms and biases start at 0 or 1, which would hide a fault.
        weight.data += 0.3 * torch.randn_like(weight) * (weight.ndim == 1)
    network.save_pretrained("base")
    byte_level.save_pretrained("base")
    adapted = trained(AutoModelForCausalLM.from_pretrained("base"), **lora)
    adapted.save_pretrained("adapter")
    calibrator = calibrated("base", adapter="adapter")

    assert lab.export("base", calibrator, "exported", adapter="adapter").difference < 1e-4
    stock = AutoModelForCausalLM.from_pretrained("exported")
    found = softmax(plain_scores(stock, AutoTokenizer.from_pretrained("exported"), PROMPT, 3)[1])
    by_hand = softmax(np.array(plain_scores(adapted, byte_level, PROMPT, 3)[1]) / 2.5)
    assert found == pytest.approx(by_hand, abs=1e-5)
    assert found == pytest.approx(predicted("base", calibrator, adapter="adapter"), abs=1e-5)
    assert (stock.generation_config.temperature, stock.generation_config.do_sample) == (0.4, True)
    if case in ("tied llama", "qwen2", "gemma3", "gpt2"):  # llama.cpp reads no head of its own for some.
        assert stock.get_output_embeddings().weight is stock.get_input_embeddings().weight


def test_predict_applies_the_temperature_once_with_either_calibrator_or_none(tiny_model, tuned):
    adapter, calibrator = tuned
    (expected,) = lab.predict(tiny_model, calibrator, NEW, adapter=adapter)
    lab.export(tiny_model, calibrator, "exported", adapter=adapter)
    shutil.copytree("exported", "copy")
    Path("copy/config.json").write_text(Path("copy/config.json").read_text() + "\n")
    for model, given in [
        ("exported", None),
        ("exported", "exported"),
        ("exported", calibrator),
        ("copy", None),
    ]:
        (answer,) = lab.predict(model, given, NEW)
        assert answer["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
        assert (answer["answer_set"], answer["abstain"]) == (expected["answer_set"], expected["abstain"])
    with pytest.raises(lab.LabError, match="weights: fitted for"):
        predicted(tiny_model, "exported")
    with pytest.raises(lab.LabError, match="needs --calibrator"):
        predicted(tiny_model)


def test_the_card_has_a_client_that_works_and_the_folder_holds_nothing_private(tiny_model, tuned):
    adapter, calibrator = tuned
    lab.export(tiny_model, calibrator, "exported", adapter=adapter)
    assert client("exported") == pytest.approx(predicted(tiny_model, calibrator, adapter=adapter), abs=1e-5)
    card, fitted = Path("exported/README.md").read_text(), lab.Calibrator.load(calibrator)
    letter = AutoTokenizer.from_pretrained(tiny_model).convert_tokens_to_ids("C")
    for text in (
        "Renormalise",
        "1 / T = 0.4",
        f"| C | `C` | {letter} |",
        f"| ECE | {fitted.measured.ece:.3f} |",
    ):
        assert text in card
    assert f"threshold **{fitted.threshold.confidence}**" in card
    for file in Path("exported").iterdir():
        for private in ("What follows", "secret", str(tiny_model.parent), tiny_model.name):
            assert private.encode() not in file.read_bytes(), file


@pytest.mark.parametrize(("format", "style"), [("paren", "plain"), ("paren", "chat"), ("bare", "chat")])
def test_the_client_has_the_exact_prompt_with_every_tokenizer(tokenizer, format, style, tmp_path):
    """In Llama-3's chat, the letters' tokens are `(A`, `(B` and so on."""
    model = save_model(tmp_path / "base", tokenizer)
    calibrator = calibrated(model, shots=2, format=format, style=style)
    lab.export(model, calibrator, "exported")
    assert client("exported") == pytest.approx(predicted(model, calibrator), abs=1e-5)
    assert "The prompt holds 2 demonstrations" in Path("exported/README.md").read_text()


def test_letters_that_are_not_read_at_one_position_are_refused(byte_level, tiny_model, tmp_path):
    byte_level.save_pretrained("words")
    tokenizer = AutoTokenizer.from_pretrained("words")
    tokenizer.add_tokens([" (A", " (B"])
    model = save_model(tmp_path / "merging", tokenizer)
    with pytest.raises(lab.LabError, match="not read at one position"):
        lab.export(model, calibrated(model), "exported")

    lab.export(tiny_model, calibrated(tiny_model, "bare", format="bare"), "exported")
    with pytest.raises(lab.LabError, match="A question has 26 options"):
        lab.predict("exported", questions=[{"question": "Which?", "options": [f"n{n}" for n in range(26)]}])


def test_a_bf16_checkpoint_is_merged_and_saved_in_fp32(byte_level, tmp_path):
    model = save_model(tmp_path / "base", byte_level, dtype=torch.bfloat16, **TIED)
    calibrator = calibrated(model, precision="bf16")
    lab.export(model, calibrator, "exported")
    assert client("exported") == pytest.approx(
        predicted(model, calibrator, precision="fp32", force=True), abs=1e-5
    )


def test_what_cannot_be_folded_or_is_another_model_is_refused(tiny_model, tuned):
    adapter, file = tuned
    fitted = lab.Calibrator.load(file)
    quantised = fitted.meant_for.model_copy(update={"precision": "nf4"})
    for changes, options, message in [
        ({"fits": {"": Kde(right=[0.9], wrong=[0.5])}, "method": "kde"}, {}, "kde is not a temperature"),
        ({"fits": {"law": Temperature(temperature=2)}}, {}, "without --per-subject"),
        ({"meant_for": quantised}, {}, "quantised as nf4"),
        ({}, {"adapter": None}, "adapter: fitted for"),
        ({}, {"adapter_scale": 1}, "adapter: fitted for"),
    ]:
        with pytest.raises(lab.LabError, match=message):
            lab.export(
                tiny_model, fitted.model_copy(update=changes), "exported", **{"adapter": adapter} | options
            )
    assert not list(Path().iterdir())


def test_a_fold_that_is_not_exact_leaves_no_folder_and_keeps_an_earlier_export(
    tiny_model, tuned, monkeypatch
):
    adapter, calibrator = tuned
    lab.export(tiny_model, calibrator, "earlier", adapter=adapter)
    before = {file: file.read_bytes() for file in Path("earlier").iterdir()}
    monkeypatch.setattr(exporter, "fold_temperature", lambda *_: None)
    for out in ("new", "earlier"):
        with pytest.raises(lab.LabError, match="cannot be folded exactly"):
            lab.export(tiny_model, calibrator, out, adapter=adapter)
    assert list(Path().iterdir()) == [Path("earlier")]
    assert {file: file.read_bytes() for file in Path("earlier").iterdir()} == before


def test_only_an_untouched_export_is_overwritten(tiny_model, tuned):
    adapter, calibrator = tuned
    for _ in range(2):
        lab.export(tiny_model, calibrator, "exported", adapter=adapter)
    for name in ("model.gguf", "README.md"):
        Path("exported", name).write_text("mine")
        with pytest.raises(lab.LabError, match=f"holds {name}"):
            lab.export(tiny_model, calibrator, "exported", adapter=adapter)
        assert Path("exported", name).read_text() == "mine"
    for out in (tiny_model, adapter, calibrator, "."):
        with pytest.raises(lab.LabError, match="new folder"):
            lab.export(tiny_model, calibrator, out, adapter=adapter)


def test_an_adapter_that_cannot_be_merged_is_refused(tiny_model):
    network = AutoModelForCausalLM.from_pretrained(tiny_model)
    trained(network, layer_replication=[[0, 2], [1, 2]]).save_pretrained("adapter")
    with pytest.raises(lab.LabError, match="cannot be merged"):
        lab.export(tiny_model, calibrated(tiny_model, adapter="adapter"), "exported", adapter="adapter")


@pytest.mark.parametrize("subjects", ["a", "ab"])
def test_the_card_says_when_each_subject_has_its_own_demonstrations(subjects, tiny_model):
    for name, start in {"scored": 0, "shown": 20}.items():
        rows = [row | {"subject": subjects[n % len(subjects)]} for n, row in enumerate(exam(6, start))]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("exam.yaml").write_text("questions: scored.jsonl\ndemonstrations: shown.jsonl\n")
    lab.export(tiny_model, calibrated(tiny_model, task="exam.yaml", shots=2), "exported")
    assert ("has its own" in Path("exported/README.md").read_text()) == (len(subjects) > 1)
