"""What a model's configuration says about how far it reads and whether prefixes may be shared."""

import sys
from typing import Any

# Attention is these families' only way to mix tokens, and they take positions from `position_ids` alone.
# tests/models/test_forward.py compares every one with its plain forward pass.
SHARING_FAMILIES = frozenset(
    {
        "cohere",
        "gemma",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "granite",
        "llama",
        "mistral",
        "mixtral",
        "olmo",
        "olmo2",
        "phi",
        "phi3",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_moe",
        "smollm3",
        "stablelm",
        "starcoder2",
    }
)
UNLIMITED = sys.maxsize


def context_window(config: Any) -> int:
    """Return the most tokens the model was built to read. Recurrent and ALiBi models state none."""
    text = config.get_text_config()
    stated = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return stated if stated and stated > 0 else UNLIMITED


def fixed_rope_length(config: Any) -> int:
    """Return the length past which the rotary frequencies depend on the longest sequence in the batch."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return context_window(config) if rope.get("rope_type") == "dynamic" else UNLIMITED


def sharing_length(model: Any) -> int:
    """Return the longest context for which a tree mask gives the plain forward pass's result, or 0."""
    config = model.config
    if not type(model).__module__.startswith("transformers."):  # other code may borrow a family's name
        return 0
    if config.model_type not in SHARING_FAMILIES or config._attn_implementation not in ("sdpa", "eager"):
        return 0
    # A mask of our own takes the place of the sliding one, which is harmless only inside the window.
    return min(getattr(config, "sliding_window", None) or UNLIMITED, fixed_rope_length(config))
