"""What a model's configuration says about how far it reads and whether prefixes may be shared."""

import sys
from typing import Any

# The tests compare every family in this file with its plain forward pass.
# Those with a sliding window, if the configuration sets one, in every layer or in the layers of one type:
_WINDOW_IN_EVERY_LAYER = frozenset({"mistral", "mixtral", "phi3", "qwen3_moe", "starcoder2"})
_WINDOW_BY_LAYER_TYPE = frozenset(
    {"gemma2", "gemma3", "gemma3_text", "gpt_oss", "qwen2", "qwen2_moe", "qwen3", "smollm3"}
)
WINDOW_FAMILIES = _WINDOW_IN_EVERY_LAYER | _WINDOW_BY_LAYER_TYPE
# Attention is these families' only way to mix tokens, and they take positions from `position_ids` alone.
SHARING_FAMILIES = WINDOW_FAMILIES | frozenset(
    {"cohere", "gemma", "gpt2", "gpt_neox", "granite", "llama", "olmo", "olmo2", "phi", "stablelm"}
)
# These also mix tokens by convolution or recurrence, which obeys no mask. Their cache holds all that state.
HYBRID_FAMILIES = frozenset(
    {"lfm2", "lfm2_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"}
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
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    lengths = [UNLIMITED]
    for each in by_layer_type or [rope]:
        if each.get("rope_type") == "longrope":
            lengths.append(each["original_max_position_embeddings"])
        elif each.get("rope_type") == "dynamic":
            lengths.append(context_window(config))
    return min(lengths)


def sliding_window(config: Any) -> int | None:
    """Return how many tokens a sliding layer sees, its own included, or None if no such layer is known."""
    text = config.get_text_config()
    if masks_by_layer_type(config):
        return text.sliding_window if "sliding_attention" in text.layer_types else None
    return text.sliding_window if text.model_type in _WINDOW_IN_EVERY_LAYER else None


def masks_by_layer_type(config: Any) -> bool:
    """Tell whether the model takes one attention mask for each type of layer."""
    return config.get_text_config().model_type in _WINDOW_BY_LAYER_TYPE


def sharing_length(model: Any) -> int:
    """Return the longest context for which a tree mask gives the plain forward pass's result, or 0."""
    if not _is_one_of(SHARING_FAMILIES, model):
        return 0
    # A family without sliding layers may still state a window, which its own cache then obeys.
    stray = None if _is_one_of(WINDOW_FAMILIES, model) else getattr(model.config, "sliding_window", None)
    return min(stray or UNLIMITED, fixed_rope_length(model.config))


def continuing_length(model: Any) -> int:
    """Return the longest context that a hybrid model can continue from a cached prefix, or 0."""
    return fixed_rope_length(model.config) if _is_one_of(HYBRID_FAMILIES, model) else 0


def _is_one_of(families: frozenset[str], model: Any) -> bool:
    text = model.config.get_text_config()
    return (
        type(model).__module__.startswith("transformers.")  # other code may borrow a family's name
        and {model.config.model_type, text.model_type} <= families
        and text._attn_implementation in ("sdpa", "eager")
        and not getattr(text, "use_bidirectional_attention", False)
    )
