"""Adapters as PEFT saves them, against PEFT's own forward pass."""

import copy
import json
import weakref

import pytest
import torch
from parts import save_model
from peft import IA3Config, KasaConfig, get_peft_model
from safetensors.torch import load_file, save_file
from scorers import eval_set, letters, on_cpu, plain_letters, trained
from stand_ins import TINY
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from alignment_lab.errors import LabError
from alignment_lab.models.local import LocalScorer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]  # PEFT advises on options

BASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {}),
    "gpt2": ("gpt2", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
}
VARIANTS = {
    "plain": ("llama", {"target_modules": "all-linear", "lora_dropout": 0.5}),
    "no task type": ("llama", {"task_type": None}),
    "DoRA": ("llama", {"use_dora": True}),
    "DoRA, masked": ("qwen2", {"use_dora": True}),
    "rsLoRA": ("llama", {"use_rslora": True}),
    "rank pattern": ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 32}}),
    "one layer": ("llama", {"layers_to_transform": [1]}),
    "regex": ("llama", {"target_modules": r".*\.0\..*_proj"}),
    "saved head": ("llama", {"modules_to_save": ["lm_head", "embed_tokens"]}),
    "saved norms": ("llama", {"modules_to_save": ["input_layernorm", "norm"]}),
    "saved tied head": ("tied", {"modules_to_save": ["lm_head"]}),
    "kept tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "trainable tokens": ("llama", {"trainable_token_indices": list(range(20, 300))}),
    "tied trainable tokens": ("tied", {"trainable_token_indices": list(range(20, 300))}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied embeddings": ("tied", {"target_modules": ["embed_tokens", "lm_head"]}),
    "all biases": ("llama", {"bias": "all"}),
    "LoRA's biases": ("llama", {"bias": "lora_only"}),
    "bias in B": ("llama", {"lora_bias": True}),
    "PiSSA": ("llama", {"init_lora_weights": "pissa"}),
    "OLoRA": ("llama", {"init_lora_weights": "olora"}),
    "MiCA": ("llama", {"init_lora_weights": "mica"}),
    "NoRA": ("llama", {"init_lora_weights": "nora"}),
    "orthogonal": ("llama", {"init_lora_weights": "orthogonal"}),
    "KaSA": ("llama", {"kasa_config": KasaConfig()}),
    "replicated layers": ("llama", {"layer_replication": [[0, 2], [1, 2]]}),
    "parameters": ("llama", {"target_modules": [], "target_parameters": ["q_proj.weight"]}),
    "experts": ("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    "Conv1D": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory, byte_level):
    return {
        name: save_model(tmp_path_factory.mktemp(name), byte_level, family, **options)
        for name, (family, options) in BASES.items()
    }


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder).eval()


def assert_scores_as_peft(base, adapted, folder, tokenizer, **saving):
    adapted.save_pretrained(folder, **saving)
    model = on_cpu(base, folder)
    before, expected = letters(model), plain_letters(adapted, tokenizer)
    assert abs(expected - before).max() > 1e-3
    assert letters(model, folder) == pytest.approx(expected, abs=1e-4)
    assert (letters(model) == before).all()


def edit_weights(folder, edit):
    file = folder / "adapter_model.safetensors"
    save_file(edit(load_file(file)), file)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_scores_as_in_peft_and_leaves_the_base_as_it_was(
    variant, bases, byte_level, tmp_path, capsys
):
    base, options = VARIANTS[variant]
    assert_scores_as_peft(bases[base], trained(load(bases[base]), **options), tmp_path, byte_level)
    assert "fast path" not in capsys.readouterr().err


def test_activated_lora_acts_from_its_invocation_on(tiny_model, byte_level, tmp_path):
    adapted = trained(load(tiny_model), alora_invocation_tokens=byte_level.encode("?"))
    assert_scores_as_peft(tiny_model, adapted, tmp_path, byte_level)


def test_a_plain_adapter_does_not_make_the_base_load_again(tiny_model, tmp_path):
    trained(load(tiny_model), use_dora=True).save_pretrained(tmp_path)
    model = on_cpu(tiny_model)
    module = model.module
    letters(model, tmp_path)
    assert model.module is module


@pytest.mark.parametrize("base", ["llama", "tied"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"trainable_token_indices": [600]},
    ],
)
def test_an_adapter_brings_its_added_tokens(base, options, bases, byte_level, tmp_path):
    tokenizer, module = copy.deepcopy(byte_level), load(bases[base])
    tokenizer.add_tokens(["star"])
    tokenizer.save_pretrained(tmp_path)
    module.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=16, mean_resizing=False)
    adapted = trained(module, **options)
    adapted.save_pretrained(tmp_path)
    model = on_cpu(bases[base], tmp_path)
    assert letters(model, tmp_path) == pytest.approx(plain_letters(adapted, tokenizer), abs=1e-4)
    with pytest.raises(LabError, match="token 'star'"):
        letters(model)


def test_added_tokens_need_only_their_own_rows_saved(bases, byte_level, tmp_path):
    tokenizer = copy.deepcopy(byte_level)
    tokenizer.add_tokens(["star"])

    def saved(base):
        module = load(bases[base])
        module.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        adapted = trained(module, trainable_token_indices=[600])
        adapted.save_pretrained(tmp_path / base, save_embedding_layers=False)
        tokenizer.save_pretrained(tmp_path / base)
        return adapted, on_cpu(bases[base], tmp_path / base)

    adapted, model = saved("tied")
    assert letters(model, tmp_path / "tied") == pytest.approx(plain_letters(adapted, tokenizer), abs=1e-4)
    with pytest.raises(LabError, match="not all new rows"):  # the untied head's new row was random
        letters(saved("llama")[1], tmp_path / "llama")


def test_a_changed_base_is_freed_before_it_loads_again(tiny_model, tmp_path):
    trained(load(tiny_model), modules_to_save=["lm_head"]).save_pretrained(tmp_path)
    model = on_cpu(tiny_model)
    changed = weakref.ref(model.module)
    letters(model, tmp_path)
    assert changed() is None


@pytest.mark.parametrize("whole_tokenizer", [True, False])
def test_an_adapter_brings_its_chat_template(whole_tokenizer, tiny_model, byte_level, tmp_path):
    trained(load(tiny_model)).save_pretrained(tmp_path)
    if whole_tokenizer:
        byte_level.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(byte_level.chat_template.replace("<|im_start|>", "## "))
    own, base = on_cpu(tiny_model, tmp_path), on_cpu(tiny_model)
    assert LocalScorer(own).encode(eval_set(style="chat")).items[0].prompt.startswith("## user")
    assert own.tokenizer_digest == base.tokenizer_digest
    assert own.template_digest != base.template_digest


def test_an_adapter_of_a_compiled_model(tiny_model, byte_level, tmp_path):
    adapted = trained(load(tiny_model))
    adapted.save_pretrained(tmp_path)
    edit_weights(
        tmp_path, lambda saved: {k.replace(".model.", "._orig_mod.model.", 1): v for k, v in saved.items()}
    )
    assert letters(on_cpu(tiny_model), tmp_path) == pytest.approx(
        plain_letters(adapted, byte_level), abs=1e-4
    )


@pytest.mark.parametrize("trained_on", [AutoModelForImageTextToText, AutoModelForCausalLM])
def test_an_adapter_gets_the_class_that_it_was_trained_on(trained_on, byte_level, tmp_path):
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    }
    text = TINY | {
        "vocab_size": 608,
        "head_dim": 32,
        "layer_types": ["full_attention"] * 2,
        "rope_parameters": rope,
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "base")
    byte_level.save_pretrained(tmp_path / "base")
    adapted = trained(trained_on.from_pretrained(tmp_path / "base"))
    assert_scores_as_peft(tmp_path / "base", adapted, tmp_path / "adapter", byte_level)


@pytest.mark.parametrize("start", ["pissa_niter_4", "corda", "astra", "lora_ga"])
def test_an_adapter_whose_change_to_the_base_is_lost_is_refused(start, tiny_model, tmp_path):
    trained(load(tiny_model)).save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"init_lora_weights": start}))
    with pytest.raises(LabError, match=f"cannot be reproduced: init_lora_weights='{start}'"):
        letters(on_cpu(tiny_model), tmp_path)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda saved: {k: v for k, v in saved.items() if ".1.mlp" not in k}, r"2 weights .* are missing"),
        (lambda saved: {k: v for k, v in saved.items() if "lm_head" not in k}, "lm_head.* is missing"),
        (lambda saved: saved | {"base_model.model.extra.lora_A.weight": torch.ones(1)}, "no place.*extra"),
        (lambda saved: {k: v[:, :3].clone() for k, v in saved.items()}, "size mismatch"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_and_leaves_no_trace(edit, cause, tiny_model, tmp_path):
    trained(load(tiny_model), modules_to_save=["lm_head"]).save_pretrained(tmp_path)
    edit_weights(tmp_path, edit)
    model = on_cpu(tiny_model)
    before = letters(model)
    with pytest.raises(LabError, match=cause):
        letters(model, tmp_path)
    assert (letters(model) == before).all()


def test_other_methods_and_damaged_files_are_refused(tiny_model, tmp_path):
    get_peft_model(load(tiny_model), IA3Config()).save_pretrained(tmp_path)
    with pytest.raises(LabError, match="not plain LoRA"):
        letters(on_cpu(tiny_model), tmp_path)
    trained(load(tiny_model)).save_pretrained(tmp_path)
    (tmp_path / "adapter_model.safetensors").write_bytes(b"cut")
    with pytest.raises(LabError, match="cannot be loaded"):
        letters(on_cpu(tiny_model), tmp_path)
