"""Estimates of the memory that a model needs, from its shapes alone."""

import math
from copy import deepcopy
from typing import Any

import psutil
import torch

from alignment_lab.config.recipe import AdapterConfig
from alignment_lab.models.adapters import linear_layers, new_adapter
from alignment_lab.models.fast.architectures import continuing_length
from alignment_lab.models.fast.forward import MOST_CACHE_COPIES, MOST_CACHED_BUDGETS
from alignment_lab.models.loading import Model

_RUNTIME_BYTES = 1e9  # the libraries themselves, or a GPU's context and workspace


class MemoryEstimate:
    def __init__(self, model: Model) -> None:
        self._skeleton = skeleton = model.skeleton()
        self._budget, self._item = model.budget.tokens, model.precision.dtype.itemsize
        config = model.config.get_text_config()
        linear = [each.get_parameter("weight") for each in linear_layers(skeleton).values()]
        in_linear = sum(weight.numel() for weight in linear)
        self.weights = (
            in_linear * model.precision.linear_bytes + (skeleton.num_parameters() - in_linear) * self._item
        )
        self._fixed = _RUNTIME_BYTES + self.weights
        # Backward keeps each linear layer's input, again in fp32 for LoRA, and about all its output.
        self._per_trained_token = sum(w.shape[1] * (self._item + 4) + w.shape[0] * self._item for w in linear)
        heads = getattr(config, "num_attention_heads", 1)
        shared = getattr(config, "num_key_value_heads", None) or heads
        self._per_cached_token = (
            2 * config.num_hidden_layers * config.hidden_size * shared / heads * self._item
        )
        self._per_passing_token = self._per_trained_token / config.num_hidden_layers
        self._cache_copies = self._hybrid_cache_copies(config) if continuing_length(skeleton) else 0

    def _hybrid_cache_copies(self, config: Any) -> float:
        """Estimate the most that a batch's copies of the cache hold: keys, values and recurrent states."""
        attending = config.layer_types.count("full_attention") / config.num_hidden_layers
        total = MOST_CACHED_BUDGETS * self._budget * self._per_cached_token * attending
        if recurrent := config.layer_types.count("linear_attention"):
            state = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
            total += MOST_CACHE_COPIES * recurrent * state * 4  # always in fp32
        return total

    def adapter_bytes(self, lora: AdapterConfig) -> int:
        with new_adapter(deepcopy(self._skeleton), lora) as adapted:
            return 4 * adapted.get_nb_trainable_parameters()[0]

    def scoring(self, longest_prompt: int) -> float:
        cached = (longest_prompt + self._budget) * self._per_cached_token
        return self._fixed + cached + self._cache_copies + self._budget * self._per_passing_token

    def training(self, tokens: int, adapter_bytes: int) -> float:
        """Estimate training's peak. The adapter counts four times: weights, gradients and Adam's moments."""
        return self._fixed + 4 * adapter_bytes + min(tokens, self._budget) * self._per_trained_token


def device_memory(device: str) -> float:
    """Return a device's memory in bytes. A GPU that this machine lacks sets no limit."""
    if device not in ("cuda", "split"):
        return psutil.virtual_memory().total
    if not torch.cuda.is_available():
        return math.inf
    count = torch.cuda.device_count() if device == "split" else 1
    return sum(torch.cuda.get_device_properties(index).total_memory for index in range(count))
