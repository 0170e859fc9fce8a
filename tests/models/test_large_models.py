"""What matters for a 7B model, on tiny ones: precision, quantisation, the dry run and safe loading."""

import json
import os
import shutil

import gpu_check
import pytest
import torch
from parts import plain_scores, save_model
from planned import last_wins
from transformers import AutoConfig, LlamaConfig

import alignment_lab as lab
from alignment_lab.config.recipe import ModelConfig
from alignment_lab.models.devices import choose_device
from alignment_lab.models.loading import Model
from alignment_lab.models.precision import Precision

pytestmark = pytest.mark.slow


def test_the_cpu_twin_of_the_gpu_check_passes(capsys):
    assert gpu_check.main(["--tiny"]) == 0
    assert capsys.readouterr().out.count("\nok") >= 12


@pytest.mark.parametrize(("bf16", "expected"), [(True, "nf4-bf16"), (False, "nf4-fp16")])
def test_a_card_without_bf16_computes_in_fp16(bf16, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: bf16 or including_emulation
    )
    assert str(Precision.choose("nf4", choose_device("auto"))) == expected
    assert str(Precision.choose("auto", "cpu")) == "fp32"


@pytest.mark.parametrize(("precision", "tolerance"), [("nf4", 1e-4), ("int8", 1e-4)])
def test_quantised_scores_equal_the_quantised_models_plain_forward(
    precision, tolerance, tiny_model, tmp_path
):
    results = lab.evaluate(
        tiny_model, "word_picking", precision=precision, device="cpu", limit=4, out=tmp_path
    )
    model = Model(ModelConfig(name=str(tiny_model), precision=precision, device="cpu"))
    assert results.rows[0]["precision"] == f"{precision}-fp32"
    assert model.module.model.layers[0].mlp.up_proj.weight.element_size() == 1
    for each in lab.Predictions.load(tmp_path / results.rows[0]["predictions"]).table.to_pylist():
        _, letters = plain_scores(model.module, model.tokenizer, each["prompt"], 4)
        assert each["letter_logprobs"] == pytest.approx(letters, abs=tolerance)


def test_a_dry_run_predicts_the_tokens_of_the_real_one_and_touches_nothing(
    small, tiny_model, tmp_path, monkeypatch
):
    overrides = last_wins([*small, "schemes=sft-mixed", "eval.tasks=general_knowledge"])
    with monkeypatch.context() as patched:
        patched.setattr(Model, "module", None)
        patched.setattr(Model, "weights", None)
        forecast = lab.dry_run("quickstart", overrides, out=tmp_path / "run")
    assert (forecast.problems, list(tmp_path.iterdir())) == ([], [])

    monkeypatch.setattr("alignment_lab.models.fast.check.check_fast_path", lambda _: None)
    tokens = {True: 0, False: 0}

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            tokens[torch.is_grad_enabled()] += inputs[0].numel()

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        rows = lab.study("quickstart", overrides, out=tmp_path / "run").rows
    assert sum(job.questions for job in forecast.jobs) == sum(row["n"] for row in rows)
    assert sum(job.scored_tokens for job in forecast.jobs) == tokens[False]
    assert sum(job.trained_tokens for job in forecast.jobs) == pytest.approx(tokens[True], rel=0.05)
    assert "Nothing found that would fail" in forecast.text()


@pytest.mark.parametrize(
    ("recipe", "precision", "low", "high"), [("llama-7b", "bf16", 15, 24), ("llama-7b-qlora", "nf4", 5, 12)]
)
def test_the_estimate_at_llama_7bs_shape_is_within_the_recipes_limit(
    recipe, precision, low, high, sentencepiece, tmp_path
):
    LlamaConfig(**gpu_check.LLAMA_7B).save_pretrained(tmp_path)
    sentencepiece.save_pretrained(tmp_path)
    overrides = [f"model.name={tmp_path}", "seeds=0", "schemes=dpo-mixed", "eval.tasks=general_knowledge"]
    forecast = lab.dry_run(recipe, overrides, out=tmp_path / "run")
    ((name, size),) = forecast.memory_bytes.items()
    assert precision in name
    assert low < size / 1e9 < high
    # 32 layers of four 4096 x 4096 and three 4096 x 11008 matrices, at rank 8 in fp32, saved 7 times
    assert forecast.disk_bytes == pytest.approx(7 * 32 * (4 * 8192 + 3 * 15104) * 8 * 4, rel=0.02)


def test_a_dry_run_lists_everything_that_would_fail(small, llama3, tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    AutoConfig.for_model("llama", num_hidden_layers=1, vocab_size=len(llama3)).save_pretrained(tmp_path)
    llama3.save_pretrained(tmp_path)
    overrides = [f"model.name={tmp_path}", "style=chat", "wandb.mode=online", "eval.tasks=mmlu,word_picking"]
    problems = lab.dry_run(
        "quickstart", last_wins([*small, *overrides, "eval.data.mmlu=absent"]), out=tmp_path / "run"
    ).problems
    causes = ["wandb login", "sft-format trains only", "sft-choice trains only", "absent is not a folder"]
    assert [cause in problem for cause, problem in zip(causes, problems, strict=True)] == [True] * 4


def test_a_models_own_code_runs_only_when_asked(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, ran = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "ran"
    code = f"from transformers import LlamaForCausalLM\nopen({str(ran)!r}, 'w').close()\n"
    (folder / "own.py").write_text(code + "class Own(LlamaForCausalLM): pass")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "own.Own"}})
    )
    lab.evaluate(folder, "word_picking", limit=2, out=tmp_path / "a")
    assert not ran.exists()
    monkeypatch.setattr("transformers.AutoModelForCausalLM.register", lambda *_, **__: None)
    lab.evaluate(folder, "word_picking", limit=2, out=tmp_path / "b", trust_remote_code=True)
    assert ran.exists()


def test_a_pickle_that_would_run_code_is_refused(byte_level, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = save_model(tmp_path / "model", byte_level)
    (folder / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(lab.LabError, match="cannot be loaded"):
        lab.evaluate(folder, "word_picking", limit=2, out=tmp_path / "run")
    assert not (tmp_path / "made").exists()


def test_no_token_or_key_reaches_the_run_directory(small, tmp_path, monkeypatch):
    secrets = {"HF_TOKEN": "hf_" + "s3cr3t" * 5, "WANDB_API_KEY": "5ec2e7ab" * 5}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    overrides = ["schemes=sft-format", "train.max_steps=1", "eval.tasks=word_picking", "wandb.mode=offline"]
    lab.study("quickstart", last_wins([*small, *overrides]), out=tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files)
    assert [
        path for path in files if any(value.encode() in path.read_bytes() for value in secrets.values())
    ] == []
