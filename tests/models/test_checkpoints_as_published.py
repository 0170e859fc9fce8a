"""Loading checkpoints in the layouts that their makers publish, and telling copies from fine-tunes."""

import json
import shutil
from importlib.resources import files

import pytest
import torch
from parts import save_model, tiny_network
from safetensors.torch import load_file, save_file
from scorers import QUESTIONS, letters, on_cpu, plain_letters, trained
from stand_ins import TINY, byte_level_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from alignment_lab.errors import LabError
from alignment_lab.models.loading import Model
from alignment_lab.questions.question import Question


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def add_tensor(folder, name):
    file = folder / "model.safetensors"
    save_file(load_file(file) | {name: torch.ones(32)}, file, {"format": "pt"})


def test_the_device_and_precision_are_printed_once_and_only_when_weights_load(tiny_model, capsys):
    model = on_cpu(tiny_model, precision="bf16")
    assert len({model.weights, model.tensors, model.tokenizer_digest, model.template_digest}) == 4
    assert capsys.readouterr().err == ""
    letters(model)
    letters(model)
    assert capsys.readouterr().err == f"Loading {tiny_model} on cpu in bf16.\n"


def test_a_model_with_only_a_multimodal_class_is_scored_on_text(byte_level, tmp_path):
    text = TINY | {"model_type": "mistral", "vocab_size": 608, "head_dim": 8}
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "mistral3", text_config=text, vision_config=vision | {"num_attention_heads": 2}
    )
    module = AutoModelForImageTextToText.from_config(config).eval()
    module.save_pretrained(tmp_path)
    byte_level.save_pretrained(tmp_path)
    assert letters(on_cpu(tmp_path)) == pytest.approx(plain_letters(module, byte_level), abs=1e-4)
    assert on_cpu(tmp_path).tensors == Model.in_memory(module, byte_level).tensors


def test_tokenizer_json_is_preferred_to_mistrals_own_file(byte_level, tmp_path):
    save_model(tmp_path, byte_level, "mistral")
    shutil.copy(files("mistral_common") / "data/tekken_240911.json", tmp_path / "tekken.json")
    assert on_cpu(tmp_path).tokenizer.encode("Answer: (A)") == byte_level.encode("Answer: (A)")


def test_weights_that_would_go_unused_are_refused(folder):
    add_tensor(folder, "model.layers.0.self_attn.q_proj.bias")
    with pytest.raises(LabError, match=r"would not use, such as model.layers.0.self_attn.q_proj.bias"):
        letters(on_cpu(folder))


@pytest.mark.parametrize("name", ["v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"])
def test_tensors_with_no_part_in_the_logits_are_let_through(name, folder, tiny_model):
    add_tensor(folder, name)
    assert (letters(on_cpu(folder)) == letters(on_cpu(tiny_model))).all()
    assert on_cpu(folder).tensors == on_cpu(tiny_model).tensors


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"}, "nf4"),
        ({"load_in_4bit": True}, "fp4"),
        ({"load_in_8bit": True}, "int8"),
    ],
)
def test_a_quantised_checkpoint_is_recorded_as_what_it_is(options, stored, tiny_model, byte_level, tmp_path):
    quantised = BitsAndBytesConfig(**options)
    module = AutoModelForCausalLM.from_pretrained(tiny_model, quantization_config=quantised, device_map="cpu")
    module.save_pretrained(tmp_path)
    byte_level.save_pretrained(tmp_path)
    model = on_cpu(tmp_path)
    assert str(model.precision) == str(Model.in_memory(module, byte_level).precision) == f"{stored}-fp32"
    assert on_cpu(tmp_path, precision=model.precision.name).precision == model.precision
    assert letters(model) == pytest.approx(plain_letters(model.module, byte_level), abs=1e-4)
    with pytest.raises(LabError, match=f"already quantised as {stored}"):
        on_cpu(tmp_path, precision="nf4" if stored == "int8" else "int8")


@pytest.mark.parametrize(("method", "cause"), [("gptq", "needs a package"), ("novel", "cannot read")])
def test_a_quantisation_that_cannot_be_read_is_named(method, cause, folder):
    edit_config(folder, quantization_config={"quant_method": method, "bits": 4})
    assert str(on_cpu(folder).precision) == f"{method}4-fp32"
    with pytest.raises(LabError, match=cause):
        letters(on_cpu(folder))


def test_int8_scores_do_not_depend_on_neighbours_or_the_budget(byte_level, tmp_path):
    module = tiny_network()
    module.model.layers[0].input_layernorm.weight.data[:8] = (
        3.0  # some tokens now have outliers, and some none
    )
    module.save_pretrained(tmp_path)
    byte_level.save_pretrained(tmp_path)
    neighbours = [*QUESTIONS, Question("other", "XYZ? 1234567890", ("#", "%", "&"), 0)]
    alone = letters(on_cpu(tmp_path, precision="int8", token_budget=2), questions=QUESTIONS[:1])
    assert letters(on_cpu(tmp_path, precision="int8"), questions=neighbours)[:1] == pytest.approx(
        alone, abs=1e-4
    )


def test_int8_gives_the_scores_and_gradients_of_its_rounded_weights(tiny_model, byte_level):
    quantised, rounded = on_cpu(tiny_model, precision="int8"), on_cpu(tiny_model).module
    for name, weight in rounded.named_parameters():
        if "_proj" in name:
            step = weight.half().abs().amax(dim=1, keepdim=True).float() / 127
            weight.data = quantised.module.get_parameter(name).data * step
    assert letters(quantised) == pytest.approx(plain_letters(rounded, byte_level), abs=1e-4)
    inputs = torch.randn(1, 5, 32, requires_grad=True)
    gradients = [
        torch.autograd.grad(each(inputs_embeds=inputs).logits.sum(), inputs)
        for each in (quantised.module, rounded)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"tie_word_embeddings": True}), ("gpt2", {}), ("mixtral", {"num_local_experts": 2})],
)
@pytest.mark.slow
def test_every_copy_of_the_weights_has_one_digest_and_a_fine_tune_another(
    family, options, byte_level, tmp_path
):
    def saved(name, **saving):
        module.save_pretrained(tmp_path / name, **saving)
        byte_level.save_pretrained(tmp_path / name)
        return tmp_path / name

    module = tiny_network(family, dtype=torch.bfloat16, **options)
    original = on_cpu(saved("original"))
    module = AutoModelForCausalLM.from_pretrained(tmp_path / "original", dtype=torch.float32)
    pickled = saved("pickled") / "model.safetensors"
    torch.save(
        load_file(pickled) if family == "mixtral" else module.state_dict(),
        pickled.with_name("pytorch_model.bin"),
    )
    pickled.unlink()
    copies = [
        on_cpu(saved("upcast")),
        on_cpu(saved("sharded", max_shard_size="20KB")),
        on_cpu(pickled.parent),
        on_cpu(tmp_path / "original", precision="nf4"),
        Model.in_memory(module, byte_level),
    ]
    assert [each.tensors for each in copies] == [original.tensors] * len(copies)
    assert copies[0].weights != original.weights
    module.get_input_embeddings().weight.data += 1e-5 * torch.randn(600, 32)
    assert on_cpu(saved("tuned")).tensors != original.tensors


def test_a_model_from_the_hub_has_the_digest_of_its_copy_in_a_folder(tiny_model, tmp_path, monkeypatch):
    commit = "a" * 40
    shutil.copytree(tiny_model, tmp_path / "models--lab--tiny" / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model = on_cpu("lab/tiny", revision=commit)
    assert (model.weights, model.tensors) == (commit, on_cpu(tiny_model).tensors)


def test_an_adapter_in_memory_changes_the_weights_but_not_the_bases_digest(tiny_model, byte_level):
    module = AutoModelForCausalLM.from_pretrained(tiny_model)
    before = Model.in_memory(module, byte_level).weights
    adapted = Model.in_memory(trained(module, modules_to_save=["lm_head"]), byte_level)
    assert adapted.weights != before
    assert adapted.tensors == on_cpu(tiny_model).tensors


@pytest.mark.slow
def test_a_tokenizers_digest_survives_saving_and_use(tokenizer, tmp_path):
    module = tiny_network(vocab_size=len(tokenizer), hidden_size=8)
    module.config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    loaded = on_cpu(tmp_path)
    loaded.tokenizer("some text", truncation=True, max_length=2)
    assert loaded.tokenizer_digest == Model.in_memory(module, tokenizer).tokenizer_digest
    assert loaded.tokenizer_digest != Model.in_memory(module, byte_level_tokenizer(300)).tokenizer_digest
