"""Running Llama's layers directly, to skip work that its own forward pass always does.

A block of queries meets only the keys that it can see, grouped heads share their keys without copies,
LoRA is added in place, and the last layer's queries and MLP run only where something is read.
The tests compare it with the plain forward pass.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional

from alignment_lab.models.fast.linear import fast_products
from alignment_lab.models.fast.prefix_tree import Ints, Row

# Queries that attend together. Fewer waste less on keys that they cannot see, but leave a GPU half idle.
_BLOCK = {"cpu": 96, "cuda": 512}
_KEY_MULTIPLE = 8  # or CUDA's kernel pads a copy of the mask in every layer

Block = tuple[slice, Tensor, Tensor]
"""Some queries, the indices of the keys that any of them sees, and the additive mask between the two."""


def applies(model: Any) -> bool:
    """Tell whether this is a Llama in which no module that we bypass is hooked, wrapped or replaced."""
    if type(model).__name__ != "LlamaForCausalLM" or model.device.type not in _BLOCK:
        return False
    passed_over = [model.model, model.model.norm]
    for layer in model.model.layers:
        passed_over += [layer, *layer.children()]
    return all(
        type(module).__module__ == type(model).__module__
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        for module in passed_over
    )


def final_states(model: Any, rows: Iterator[Row]) -> Iterator[tuple[Ints, Tensor]]:
    """Yield for each row the contexts that end in it, and the (C, hidden) states that the head reads."""
    body, config, device = model.model, model.config, model.device
    groups = config.num_attention_heads // config.num_key_value_heads
    past: dict[int, list[Tensor]] = {}
    for row in rows:
        # A copy to a GPU waits for it to finish. So all are made here, after the work that can overlap.
        plans = [_plan(each, _BLOCK[device.type]) for each in (row.visible, row.visible[row.columns])]
        tokens, positions, kept, columns = (
            torch.as_tensor(each, device=device)
            for each in (row.tokens, row.positions, row.kept, row.columns)
        )
        hidden = body.embed_tokens(tokens)
        blocks, last_blocks = ([_block(*each, groups, hidden) for each in plan] for plan in plans)
        cos, sin = (each[0, :, None] for each in body.rotary_emb(hidden, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()
        for index, layer in enumerate(body.layers):
            attention, mlp = layer.self_attn, layer.mlp
            normed = _normed(layer.input_layernorm, hidden)
            keys = _rotated(_heads(attention.k_proj, normed, attention.head_dim), cos, sin)
            new = [keys, _heads(attention.v_proj, normed, attention.head_dim)]
            if index in past:
                new = [torch.cat(both) for both in zip(past.pop(index), new, strict=True)]
            if len(kept):
                past[index] = [each.index_select(0, kept) for each in new]
            if index == len(body.layers) - 1:
                if not len(columns):
                    break
                hidden, normed, cos, sin = (
                    each.index_select(0, columns) for each in (hidden, normed, cos, sin)
                )
                blocks = last_blocks
            queries = _rotated(_heads(attention.q_proj, normed, attention.head_dim), cos, sin)
            mixed = torch.cat([_attend(queries, new, block, attention.scaling) for block in blocks])
            hidden = hidden + _project(attention.o_proj, mixed)
            normed = _normed(layer.post_attention_layernorm, hidden)
            gated = mlp.act_fn(_project(mlp.gate_proj, normed)) * _project(mlp.up_proj, normed)
            hidden = hidden + _project(mlp.down_proj, gated)
        else:
            yield row.contexts, _normed(body.norm, hidden)


def _plan(visible: np.ndarray, size: int) -> list[tuple[slice, Ints, np.ndarray]]:
    """Cut the queries into blocks, each with the keys that it sees and a boolean mask over them."""
    plan: list[tuple[slice, Ints, np.ndarray]] = []
    for start in range(0, len(visible), size):
        span = slice(start, start + size)
        seen = np.flatnonzero(visible[span].any(axis=0))
        padding = (0, -len(seen) % _KEY_MULTIPLE)
        plan.append(
            (span, np.pad(seen, padding), np.pad(visible[span].take(seen, axis=1), [(0, 0), padding]))
        )
    return plan


def _block(span: slice, seen: Ints, sees: np.ndarray, groups: int, like: Tensor) -> Block:
    mask = torch.where(torch.as_tensor(sees, device=like.device), like.new_zeros(()), -torch.inf)
    return span, torch.as_tensor(seen, device=like.device), mask.repeat(groups, 1)


def _attend(queries: Tensor, past: list[Tensor], block: Block, scale: float) -> Tensor:
    """Compute one block's attention. Query heads that share a key head are stacked as more queries."""
    span, seen, mask = block
    queries = queries[span]
    keys, values = (each.index_select(0, seen).transpose(0, 1)[None] for each in past)
    count, heads, size = queries.shape
    packed = queries.transpose(0, 1).reshape(1, keys.shape[1], -1, size)
    mixed = functional.scaled_dot_product_attention(packed, keys, values, mask, scale=scale)
    return mixed.reshape(heads, count, size).transpose(0, 1).reshape(count, -1)


def _normed(norm: Any, inputs: Tensor) -> Tensor:
    return functional.rms_norm(inputs, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _heads(projection: nn.Module, inputs: Tensor, size: int) -> Tensor:
    return _project(projection, inputs).view(len(inputs), -1, size)


def _rotated(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, dims=-1), signed_sin)


def _project(module: Any, inputs: Tensor) -> Tensor:
    """Apply a linear layer, adding LoRA in place. PEFT writes the whole output three more times, in fp32."""
    with fast_products(inputs.device):
        if type(module) is not lora.Linear or module.disable_adapters or module.merged or module.lora_variant:
            return module(inputs)
        outputs = module.base_layer(inputs)
    for name in module.active_adapters:
        if name in module.lora_A:
            down, up = module.lora_A[name], module.lora_B[name]
            narrow = functional.linear(module.lora_dropout[name](inputs), down.weight.to(outputs.dtype))
            outputs = outputs.addmm_(narrow, up.weight.T.to(outputs.dtype), alpha=module.scaling[name])
            if up.bias is not None:
                outputs = outputs.add_(up.bias, alpha=module.scaling[name])
    return outputs
