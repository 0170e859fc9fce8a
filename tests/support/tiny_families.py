"""A tiny random model of each family that shares prefixes."""

import torch
from parts import tiny_network
from stand_ins import TINY
from transformers import AutoConfig, AutoModelForImageTextToText

WINDOW = 5
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT = {**EXPERTS, "shared_expert_intermediate_size": 16}
CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
RECURRENCES = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "rms_norm_eps": 1e-3,  # or normalising a head that is near zero magnifies the plain pass's own rounding
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
OPTIONS = {
    "cohere": {"logit_scale": 0.3},
    "gemma": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": {"head_dim": 8},
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {"logits_scaling": 4.0},
    "lfm2": CONVOLUTIONS,
    "lfm2_moe": {**CONVOLUTIONS, **EXPERTS, "num_dense_layers": 1},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": SHARED_EXPERT,
    "qwen3": {"head_dim": 8},
    "qwen3_5_text": RECURRENCES,
    "qwen3_5_moe_text": {**RECURRENCES, **SHARED_EXPERT},
    "qwen3_moe": EXPERTS,
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
VISION_TOWERS = {
    "gemma3": {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2},
    "qwen3_5": QWEN_VISION,
    "qwen3_5_moe": QWEN_VISION,
}


def tiny_of(family, vocab_size=600, dtype=torch.float32, attention=None, **options):
    """The multimodal families come inside their wrapper, and `options` are then for the text model."""
    if family in VISION_TOWERS:
        text = TINY | OPTIONS[f"{family}_text"] | options | {"vocab_size": vocab_size}
        config = AutoConfig.for_model(family, text_config=text, vision_config=VISION_TOWERS[family])
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config, attn_implementation=attention, dtype=dtype)
    else:
        model = tiny_network(family, vocab_size, attention, dtype=dtype, **OPTIONS.get(family, {}) | options)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # or a recurrent state fades within a token, and its loss would not show
            weight.data.fill_(-3)
    return model.eval()


def windowed(family, vocab_size=600, **options):
    """With a window of five tokens, in only one of the two layers where the family allows that."""
    options["sliding_window"] = WINDOW
    if family.startswith(("qwen", "smollm")):
        options["use_sliding_window"] = True
    if family not in ("mistral", "mixtral", "phi3", "qwen3_moe", "starcoder2"):
        options.setdefault("layer_types", ["sliding_attention", "full_attention"])
    return tiny_of(family, vocab_size, **options)
