"""The scorer: models in memory, devices, memory running out, and the check of the fast path."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from accelerate import dispatch_model
from parts import plain_logprobs, tiny_network
from scorers import eval_set, letters, on_cpu, plain_letters, trained

from alignment_lab.config.recipe import AdapterConfig, ModelConfig
from alignment_lab.errors import LabError
from alignment_lab.models import devices, scoring
from alignment_lab.models.adapters import new_adapter
from alignment_lab.models.budget import TokenBudget
from alignment_lab.models.fast import forward, llama
from alignment_lab.models.loading import Model
from alignment_lab.models.local import LocalScorer

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)."


@pytest.mark.slow
def test_the_protocol_imports_no_torch():
    code = "import sys, alignment_lab.models.scorer; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("adapted", [False, True])
def test_a_model_in_memory_is_scored_as_it_is_and_left_so(adapted, byte_level):
    module = tiny_network(attention_dropout=0.5)
    module = trained(module, lora_dropout=0.5) if adapted else module
    expected, model = plain_letters(module, byte_level), Model.in_memory(module, byte_level)
    module.train().get_output_embeddings().eval()

    def state():
        modes = [layer.training for layer in module.modules()]
        trainable = [weight.requires_grad for weight in module.parameters()]
        return modes, trainable, model.weights, torch.get_rng_state().tolist()

    before = state()
    assert letters(model) == pytest.approx(expected, abs=1e-4)
    assert state() == before
    next(module.parameters()).data[5, 5] += 1
    assert model.weights != before[2]


@pytest.mark.parametrize("options", [{}, {"init_lora_weights": "olora", "modules_to_save": ["lm_head"]}])
def test_a_saved_adapter_leaves_no_trace_on_a_model_in_memory(options, byte_level, tmp_path):
    adapted = trained(tiny_network(), **options)
    adapted.save_pretrained(tmp_path)
    model = Model.in_memory(tiny_network().train(), byte_level)
    before = model.weights, torch.get_rng_state().tolist()
    assert letters(model, tmp_path) == pytest.approx(plain_letters(adapted, byte_level), abs=1e-4)
    assert (model.weights, torch.get_rng_state().tolist()) == before
    assert model.module.training
    assert all(weight.requires_grad for weight in model.module.parameters())
    with pytest.raises(LabError, match="already has an adapter"):
        letters(Model.in_memory(adapted, byte_level), tmp_path)


def test_what_cannot_apply_to_a_model_in_memory_is_refused(byte_level):
    module = tiny_network()
    assert Model.in_memory(module, byte_level, ModelConfig(device="cpu", max_length=99)).max_length == 99
    for option in ({"precision": "bf16"}, {"device": "cuda"}, {"revision": "main"}):
        with pytest.raises(LabError, match="does not apply to a model in memory"):
            Model.in_memory(module, byte_level, ModelConfig(**option))
    with pytest.raises(LabError, match="needs its tokenizer"):
        Model.in_memory(module, None)
    with pytest.raises(LabError, match="is a LlamaModel"):
        Model.in_memory(module.model, byte_level)


def test_offloaded_layers_are_refused(tiny_model, byte_level, tmp_path, monkeypatch):
    placement = {"model": "cpu", "lm_head": "disk"}
    with pytest.raises(LabError, match="offloaded"):
        Model.in_memory(dispatch_model(tiny_network(), placement, offload_dir=tmp_path), byte_level)
    monkeypatch.setattr(devices, "device_map", lambda _: placement)
    with pytest.raises(LabError, match=r"offloaded .* lm_head.weight"):
        letters(on_cpu(tiny_model))


@pytest.fixture
def old_driver(monkeypatch):
    ones = torch.ones

    def fails_on_cuda(*shape, device=None, **options):
        if device == "cuda":
            raise RuntimeError(f"{OLD_DRIVER}\nMore advice.")
        return ones(*shape, device=device, **options)

    monkeypatch.setattr(torch, "ones", fails_on_cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


@pytest.mark.parametrize("device", ["cuda", "split"])
def test_a_missing_gpu_stops_loading_but_not_planning(device, tiny_model, old_driver):
    model = Model(ModelConfig(name=str(tiny_model), device=device))
    assert (str(model.precision), LocalScorer(model).questions_per_part) == ("bf16", 512)
    with pytest.raises(LabError, match=r"(?s)too old \(found version 12040\).*whl/cu126"):
        letters(model)


def test_auto_says_why_it_passes_over_a_gpu(tiny_model, old_driver, capsys):
    letters(Model(ModelConfig(name=str(tiny_model))))
    assert OLD_DRIVER in capsys.readouterr().err


def test_scoring_goes_on_after_cublas_fails_to_allocate(tiny_model, monkeypatch):
    scorer, done = LocalScorer(on_cpu(tiny_model, token_budget=64)), []
    expected = letters(scorer.model)

    def fails_late(model, contexts, budget):
        yield from forward.next_token_logits(model, contexts, budget)
        if budget > 16:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    monkeypatch.setattr(scoring, "next_token_logits", fails_late)
    with scorer.loaded():
        scores = scorer.score(scorer.encode(eval_set()), done.append)
    assert scores.letter_logprobs == pytest.approx(expected, abs=1e-4)
    assert (scorer.model.budget.tokens, sum(done)) == (16, 2)


def test_other_runtime_errors_are_not_retried():
    budget = TokenBudget()
    with pytest.raises(RuntimeError, match="size"):
        budget.fit(lambda: torch.ones(2) @ torch.ones(3))
    assert budget.tokens == 2048


def broken(*_):
    raise AttributeError("renamed in this version")


@pytest.mark.parametrize(
    ("owner", "name", "fault", "said", "path"),
    [
        (llama, "_rotated", lambda heads, *_: heads, "differs from a plain forward pass", "BATCHED"),
        (llama, "attend", broken, "renamed in this version", "BATCHED"),
        (forward, "in_fp32", lambda head, hidden: 2 * head(hidden), "differs from a plain", "SINGLE"),
    ],
)
def test_a_faulty_fast_path_gives_way_to_a_plain_one(
    owner, name, fault, said, path, tiny_model, byte_level, monkeypatch, capsys
):
    monkeypatch.setattr(owner, name, fault)
    model = on_cpu(tiny_model)
    assert letters(model) == pytest.approx(plain_letters(model.module, byte_level), abs=1e-4)
    assert capsys.readouterr().err.count(said) == 1
    assert forward.path_of(model.module).name == path

    context = np.arange(5, 15)
    with new_adapter(model.module, AdapterConfig()) as adapted:
        weights = [weight for weight in adapted.parameters() if weight.requires_grad]
        ours = forward.all_logits(model.module, [context], 512)[0, 7]
        plain = adapted(input_ids=torch.tensor(context[None])).logits[0, -1, 7]
        torch.testing.assert_close(*(torch.autograd.grad(each, weights) for each in (ours, plain)))


def test_a_fault_that_only_an_adapter_shows_is_found(tiny_model, byte_level, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(llama, "_project", lambda layer, inputs: getattr(layer, "base_layer", layer)(inputs))
    adapted, scored, training = trained(tiny_network()), on_cpu(tiny_model), on_cpu(tiny_model).module
    adapted.save_pretrained(tmp_path)
    letters(scored)
    assert "fast path" not in capsys.readouterr().err
    assert letters(scored, tmp_path) == pytest.approx(plain_letters(adapted, byte_level), abs=1e-4)
    before = plain_logprobs(training, range(5, 15))
    with new_adapter(training, AdapterConfig()):
        assert forward.path_of(training).name == "BATCHED"
        assert torch.equal(plain_logprobs(training, range(5, 15)), before)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "int8", "nf4"])
def test_rounding_does_not_cost_the_fast_path(precision, tiny_model):
    assert forward.path_of(on_cpu(tiny_model, precision=precision).module).name == "SHARED"
