"""Llama's layers run directly on a CPU, for what its own forward pass cannot leave out.

A block of queries meets only the keys that it can see, grouped heads share their keys without copies,
LoRA is added in place, and the last layer's queries and MLP run only where something is read.
This is the only code that reaches inside a model's layers. tests/test_forward.py holds it to the plain pass.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional

from alignment_lab.models.prefix_tree import Ints, Row

ROW_TOKENS = 1024
_BLOCK = 96

Block = tuple[slice, Tensor, Tensor]
"""Some queries, the indices of the keys that any of them sees, and the additive mask between the two."""


def applies(model: Any) -> bool:
    """Not where someone has hooked, wrapped or replaced a module that would be passed over."""
    if type(model).__name__ != "LlamaForCausalLM" or (model.device.type, model.dtype) != (
        "cpu",
        torch.float32,
    ):
        return False
    passed_over = [
        model.model,
        *(part for layer in model.model.layers for part in (layer, layer.self_attn, layer.mlp)),
    ]
    return all(
        type(module).__module__ == type(model).__module__
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        for module in passed_over
    )


def final_states(model: Any, rows: Iterator[Row]) -> Iterator[tuple[Ints, Tensor]]:
    """For each row: the contexts that end in it, and the (C, hidden) states that the head reads."""
    body, config = model.model, model.config
    groups = config.num_attention_heads // config.num_key_value_heads
    past = [torch.empty(2, config.num_key_value_heads, 0, layer.self_attn.head_dim) for layer in body.layers]
    for row in rows:
        hidden = body.embed_tokens(torch.as_tensor(row.tokens))
        cos, sin = (
            each[0, :, None] for each in body.rotary_emb(hidden, torch.as_tensor(row.positions)[None])
        )
        sin = sin * torch.tensor([-1.0, 1.0]).repeat_interleave(sin.shape[-1] // 2)
        kept, blocks = torch.as_tensor(row.kept), _blocks(row.visible, groups)
        for index, layer in enumerate(body.layers):
            attention, mlp = layer.self_attn, layer.mlp
            normed = layer.input_layernorm(hidden)
            keys = _rotated(_heads(attention.k_proj, normed, attention.head_dim), cos, sin)
            values = _heads(attention.v_proj, normed, attention.head_dim)
            new = torch.stack([keys.transpose(0, 1), values.transpose(0, 1)])
            past[index] = torch.cat([past[index].index_select(2, kept), new], dim=2)
            if index == len(past) - 1:
                if not len(row.columns):
                    break
                hidden, normed, cos, sin = (each[row.columns] for each in (hidden, normed, cos, sin))
                blocks = _blocks(row.visible[row.columns], groups)
            queries = _rotated(_heads(attention.q_proj, normed, attention.head_dim), cos, sin)
            mixed = torch.cat([_attend(queries, past[index], block, attention.scaling) for block in blocks])
            hidden = hidden + _project(attention.o_proj, mixed)
            normed = layer.post_attention_layernorm(hidden)
            gated = mlp.act_fn(_project(mlp.gate_proj, normed)) * _project(mlp.up_proj, normed)
            hidden = hidden + _project(mlp.down_proj, gated)
        else:
            yield row.contexts, body.norm(hidden)


def _blocks(visible: np.ndarray, groups: int) -> list[Block]:
    blocks = []
    for members in np.array_split(np.arange(len(visible)), -(-len(visible) // _BLOCK)):
        seen = np.flatnonzero(visible[members].any(axis=0))
        mask = np.where(visible[np.ix_(members, seen)], np.float32(0), np.float32("-inf"))
        span = slice(members[0], members[-1] + 1)
        blocks.append((span, torch.as_tensor(seen), torch.as_tensor(np.tile(mask, (groups, 1)))))
    return blocks


def _attend(queries: Tensor, past: Tensor, block: Block, scale: float) -> Tensor:
    """The query heads that share a key head are laid end to end, as if they were more queries."""
    span, seen, mask = block
    (count, heads, size), (keys, values) = queries[span].shape, past.index_select(2, seen)[:, None]
    packed = queries[span].transpose(0, 1).reshape(1, past.shape[1], -1, size)
    mixed = functional.scaled_dot_product_attention(packed, keys, values, mask, scale=scale)
    return mixed.reshape(heads, count, size).transpose(0, 1).reshape(count, -1)


def _heads(projection: nn.Module, inputs: Tensor, size: int) -> Tensor:
    return _project(projection, inputs).unflatten(-1, (-1, size))


def _rotated(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, dims=-1), signed_sin)


def _project(module: Any, inputs: Tensor) -> Tensor:
    """PEFT's own forward writes the layer's whole output three more times."""
    if type(module) is not lora.Linear or module.disable_adapters or module.merged or module.lora_variant:
        return module(inputs)
    outputs = module.base_layer(inputs)
    for name in module.active_adapters:
        if name in module.lora_A:
            down, up = module.lora_A[name], module.lora_B[name]
            outputs = outputs.addmm_(
                down(module.lora_dropout[name](inputs)), up.weight.T, alpha=module.scaling[name]
            )
            if up.bias is not None:
                outputs = outputs + module.scaling[name] * up.bias
    return outputs
