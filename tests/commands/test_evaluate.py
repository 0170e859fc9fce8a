import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from statistics import stdev

import pytest
import torch
from parts import plain_scores, save_model, tiny_network
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from stock_lm_eval import lm_eval_logprobs
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import alignment_lab as lab
from alignment_lab.cli import app

pytestmark = pytest.mark.slow

QUESTIONS = (
    "question,A,B,C,answer\nTwo and two?,4,5,None,A\nSky?,red,blue,,b\nSnow?,white,black,green,white\n"
)


@pytest.fixture
def quiz(tmp_path):
    path = tmp_path / "quiz.csv"
    path.write_text(QUESTIONS)
    return path


def save_lora(network, folder, **options):
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    get_peft_model(network, config).save_pretrained(folder)
    return folder


def samples_of(model, task, folder, **options):
    lab.evaluate(model, task, out=folder / "run", samples=folder / "samples.jsonl", **options)
    return [json.loads(line) for line in (folder / "samples.jsonl").read_text().splitlines()]


def test_json_is_all_that_is_printed_and_samples_hold_each_question(tiny_model, quiz, tmp_path):
    arguments = ["eval", "--model", tiny_model, "--task", quiz, "--out", tmp_path / "run", "--json"]
    arguments += ["--format", "paren,bare", "--samples", tmp_path / "samples.jsonl"]
    paren, bare = json.loads(CliRunner().invoke(app, list(map(str, arguments))).stdout)
    labels = {"model": str(tiny_model), "scheme": "base", "seed": None, "step": 0, "task": "quiz", "shots": 0}
    assert (
        paren.items() >= (labels | {"format": "paren", "style": "plain", "n": 3, "precision": "fp32"}).items()
    )
    assert bare["format_prob"] is None
    samples = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    assert [(each["options"], each["answer"]) for each in samples[:2]] == [
        (["4", "5", "None"], 0),
        (["red", "blue"], 1),
    ]
    assert [len(each["letter_logprobs"]) for each in samples] == [3, 2, 3] * 2
    assert samples[0]["prompt"].endswith("(C) None\nAnswer:")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(("format", "identifier", "gap"), [("paren", " (", ""), ("bare", "", " ")])
def test_logprobs_agree_with_lm_eval(family, format, identifier, gap, byte_level, tmp_path):
    folder = save_model(tmp_path / "model", byte_level, family)
    samples = samples_of(folder, "general_knowledge", tmp_path, limit=6, shots=3, format=format)
    network = AutoModelForCausalLM.from_pretrained(folder)
    pairs = [(each["prompt"] + identifier, gap + letter) for each in samples for letter in "ABCD"]
    ours = [value for each in samples for value in each["letter_logprobs"]]
    if identifier:
        pairs += [(each["prompt"], identifier) for each in samples]
        ours += [each["format_logprob"] for each in samples]
    assert ours == pytest.approx(lm_eval_logprobs(network, byte_level, pairs, batch_size=4), abs=1e-4)


def test_several_draws_report_their_spread(tiny_model, tmp_path):
    results = lab.evaluate(tiny_model, "word_picking", shots=2, draws=3, limit=8, out=tmp_path)
    confidences = [row["confidence"] for row in results.rows]
    assert len(set(confidences)) == 3
    assert results.rows[0]["spread"]["confidence"] == pytest.approx(stdev(confidences))
    assert "sd, 3 draws" in results.table()


def test_a_repeat_is_reused_but_never_after_anything_that_matters_has_changed(byte_level, quiz, tmp_path):
    model = save_model(tmp_path / "model", byte_level)
    adapter = save_lora(tiny_network(), tmp_path / "adapter")

    def stored(**options):
        results = lab.evaluate(model, quiz, out=tmp_path / "run", **options)
        path = results.out / results.rows[0]["predictions"]
        return path, path.stat().st_mtime_ns

    seen = [stored()]
    assert stored() == seen[0]
    seen += [stored(precision="bf16"), stored(format="bare"), stored(style="chat"), stored(adapter=adapter)]
    save_lora(tiny_network(seed=1), adapter)
    seen.append(stored(adapter=adapter))
    save_model(model, byte_level, seed=1)
    seen.append(stored())
    quiz.write_text(QUESTIONS.replace(",b\n", ",a\n"))
    seen.append(stored())
    assert len({path for path, _ in seen}) == len(seen)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"use_rslora": True, "lora_bias": True, "lora_dropout": 0.5},
        {"target_modules": ["lm_head", "q_proj"]},
        {"modules_to_save": ["lm_head", "norm"]},
    ],
)
def test_adapters_from_elsewhere_score_as_in_peft(options, tiny_model, byte_level, quiz, tmp_path):
    adapter = save_lora(tiny_network(), tmp_path / "adapter", **options)
    weights = load_file(adapter / "adapter_model.safetensors")
    save_file({name: 1.1 * weight for name, weight in weights.items()}, adapter / "adapter_model.safetensors")
    network = PeftModel.from_pretrained(tiny_network(), adapter).eval()
    for sample in samples_of(tiny_model, quiz, tmp_path, adapter=adapter):
        _, letters = plain_scores(network, byte_level, sample["prompt"], len(sample["options"]))
        assert sample["letter_logprobs"] == pytest.approx(letters, abs=1e-4)


@pytest.mark.parametrize("other", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"hidden_size": 64}])
def test_an_adapter_of_another_model_is_refused(other, tiny_model, quiz, tmp_path):
    adapter = save_lora(tiny_network(**other), tmp_path / "adapter")
    with pytest.raises(lab.LabError, match="does not fit this model"):
        lab.evaluate(tiny_model, quiz, adapter=adapter, out=tmp_path / "run")


def test_an_adapter_that_scoring_would_bypass_is_refused(tiny_model, quiz, tmp_path):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(tiny_network(), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(lab.LabError, match="not plain LoRA"):
        lab.evaluate(tiny_model, quiz, adapter=tmp_path / "adapter", out=tmp_path / "run")


def test_a_bf16_checkpoint_is_scored_in_fp32_on_a_cpu(byte_level, quiz, tmp_path):
    tiny_network().bfloat16().save_pretrained(tmp_path / "model")
    byte_level.save_pretrained(tmp_path / "model")
    sample, *_ = samples_of(tmp_path / "model", quiz, tmp_path, device="cpu")
    network = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    assert sample["letter_logprobs"] == pytest.approx(
        plain_scores(network, byte_level, sample["prompt"], 3)[1], abs=1e-4
    )


def without_head(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_head, r"such as lm_head\.weight, and they would be random"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: tiny_network(intermediate_size=8).config.save_pretrained(folder), "would be random"),
        (lambda folder: tiny_network(vocab_size=300).save_pretrained(folder), "600 tokens and embeds 300"),
        (lambda folder: (folder / "config.json").unlink(), "cannot be loaded"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "cannot be loaded"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "is an adapter"),
    ],
)
def test_an_incomplete_model_is_refused(damage, message, tiny_model, quiz, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    damage(folder)
    with pytest.raises(lab.LabError, match=message):
        lab.evaluate(folder, quiz, out=tmp_path / "run")


def test_samples_never_overwrite_the_questions(tiny_model, quiz, tmp_path):
    with pytest.raises(lab.LabError, match="name a new file"):
        lab.evaluate(tiny_model, quiz, samples=quiz, out=tmp_path / "run")
    assert quiz.read_text() == QUESTIONS


@pytest.mark.parametrize(
    ("code", "message"),
    [("GatedRepo", "is gated. Accept its licence .*hf auth login"), ("RepoNotFound", "Check the spelling")],
)
def test_a_model_that_the_hub_withholds_gets_advice(code, message, quiz, tmp_path, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        try:
            with pytest.raises(lab.LabError, match=message):
                lab.evaluate("someone/withheld", quiz, out=tmp_path / "run")
        finally:
            server.shutdown()


def test_show_marks_the_trained_tokens(sentencepiece, tmp_path):
    sentencepiece.save_pretrained(tmp_path)
    printed = CliRunner().invoke(app, ["show", "llama-7b", "--tokenizer", str(tmp_path)]).stdout
    letter = printed.split("sft-choice")[1].split("[")[1][0]
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert printed.startswith("<s>")
    assert {
        f"sft-format [ (]{letter})",
        f"sft-choice ([{letter}])",
        f"dpo-choice chosen [ (][{letter}][)]",
    } <= {*lines}


@pytest.mark.parametrize("scale", [0, 0.4])
def test_a_scaled_adapter_scores_as_one_whose_weights_were_multiplied(
    scale, tiny_model, byte_level, quiz, tmp_path
):
    adapter = save_lora(tiny_network(), tmp_path / "adapter", use_rslora=True)
    network = PeftModel.from_pretrained(tiny_network(), adapter).eval()
    for name, weight in network.named_parameters():
        weight.data *= scale if "lora_B" in name else 1
    for sample in samples_of(tiny_model, quiz, tmp_path, adapter=adapter, adapter_scale=scale):
        _, letters = plain_scores(network, byte_level, sample["prompt"], len(sample["options"]))
        assert sample["letter_logprobs"] == pytest.approx(letters, abs=1e-4)


def test_an_adapter_that_no_scale_takes_back_to_its_base_is_not_scaled(tiny_model, quiz, tmp_path):
    adapter = save_lora(tiny_network(), tmp_path / "adapter", use_dora=True)
    with pytest.raises(lab.LabError, match="Leave out --adapter-scale"):
        lab.evaluate(tiny_model, quiz, adapter=adapter, adapter_scale=0.5, out=tmp_path / "run")
