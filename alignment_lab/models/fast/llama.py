"""Running Llama's layers directly, to skip work that its own forward pass always does.

A block of queries meets only the keys that it can see, LoRA is added in place, and the last layer's queries
and MLP run only where something is read. The tests compare it with the plain forward pass.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn import functional

from alignment_lab.models.fast.architectures import sliding_window
from alignment_lab.models.fast.attention import BLOCK_QUERIES, Block, attend, blocks_of
from alignment_lab.models.fast.lanes import in_lanes, lane_count
from alignment_lab.models.fast.linear import fast_products
from alignment_lab.models.fast.prefix_tree import Ints, PrefixTree, Row

# Mistral and Qwen2 have Llama's layers. Qwen3 also normalises each head's queries and keys.
_CLASSES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
_ROWS_IN_LANES = 8  # at a time. The lanes wait for each other after these, whose masks are all in memory.


class Past(NamedTuple):
    """One layer's (heads, tokens, size) keys and values of a row's ancestors."""

    keys: Tensor
    values: Tensor


def applies(model: Any) -> bool:
    """Tell whether this has Llama's layers, and no module that we bypass is hooked, wrapped or replaced."""
    is_known = type(model).__name__ in _CLASSES and model.device.type in BLOCK_QUERIES
    if not is_known or sliding_window(model.config):
        return False
    passed_over = [model.model, model.model.norm]
    for layer in model.model.layers:
        passed_over += [layer, *layer.children()]
    return all(
        type(module).__module__ == type(model).__module__
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        for module in passed_over
    )


@dataclass
class _RowState:
    """One row on its way through the layers."""

    hidden: Tensor
    cos: Tensor
    signed_sin: Tensor
    blocks: list[Block]
    last_blocks: list[Block]
    """Those of the last layer, which has queries only at `columns`."""
    kept: Tensor
    columns: Tensor

    @classmethod
    def of(cls, model: Any, row: Row) -> Self:
        """Make every copy to the device now, as each waits for a GPU to finish its work."""
        body, groups = model.model, model.config.num_attention_heads // model.config.num_key_value_heads
        blocks, last = (
            blocks_of(each, groups, body.embed_tokens.weight)
            for each in (row.visible, row.visible[row.columns])
        )
        tokens, positions, kept, columns = (
            torch.as_tensor(each, device=model.device)
            for each in (row.tokens, row.positions, row.kept, row.columns)
        )
        hidden = body.embed_tokens(tokens)
        cos, sin = (each[0, :, None] for each in body.rotary_emb(hidden, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()
        return cls(hidden, cos, sin, blocks, last, kept, columns)

    def pass_through(self, layer: Any, past: Past | None, is_last: bool) -> Past | None:
        """Apply one layer. Take its keys and values of this row's ancestors, and return the next row's."""
        attention, mlp = layer.self_attn, layer.mlp
        hidden, cos, sin = self.hidden, self.cos, self.signed_sin
        normed = _normed(layer.input_layernorm, hidden)
        keys = _appended(past and past.keys, _rotated(_heads(attention, "k", normed), cos, sin))
        values = _appended(past and past.values, _heads(attention, "v", normed))
        if is_last:
            hidden, normed, cos, sin = (each[self.columns] for each in (hidden, normed, cos, sin))
        if len(hidden):
            queries = _rotated(_heads(attention, "q", normed), cos, sin)
            blocks = self.last_blocks if is_last else self.blocks
            hidden = hidden + _project(
                attention.o_proj, attend(queries, keys, values, blocks, attention.scaling)
            )
            normed = _normed(layer.post_attention_layernorm, hidden)
            gated = mlp.act_fn(_project(mlp.gate_proj, normed)) * _project(mlp.up_proj, normed)
            self.hidden = hidden + _project(mlp.down_proj, gated)
        return (
            Past(keys.index_select(1, self.kept), values.index_select(1, self.kept))
            if len(self.kept)
            else None
        )


def final_states(model: Any, tree: PrefixTree, row_tokens: int, budget: int) -> Iterator[tuple[Ints, Tensor]]:
    """Yield for each row the contexts that end in it, and the (C, hidden) states that the head reads."""
    has_room = len(tree.tokens) > row_tokens and budget >= 2 * row_tokens
    lanes = lane_count(model.device) if has_room else 1
    rows, past = tree.rows(row_tokens, multiple=lanes), [None] * len(model.model.layers)
    while group := list(islice(rows, 1 if lanes == 1 else _ROWS_IN_LANES)):
        states = [_RowState.of(model, row) for row in group]
        step = partial(_step, model.model.layers, states, past)
        in_lanes(step, len(states), len(past), lanes)
        for row, state in zip(group, states, strict=True):
            if len(row.contexts):
                yield row.contexts, _normed(model.model.norm, state.hidden)


def _step(layers: Any, states: list[_RowState], past: list[Any], row: int, layer: int) -> None:
    with fast_products(states[row].hidden):
        past[layer] = states[row].pass_through(layers[layer], past[layer], is_last=layer == len(layers) - 1)


def _appended(earlier: Tensor | None, heads: Tensor) -> Tensor:
    by_head = heads.transpose(0, 1)
    return by_head.contiguous() if earlier is None else torch.cat([earlier, by_head], dim=1)


def _normed(norm: Any, inputs: Tensor) -> Tensor:
    return functional.rms_norm(inputs, norm.weight.shape, norm.weight, norm.variance_epsilon)


def _heads(attention: Any, kind: str, inputs: Tensor) -> Tensor:
    """Return the (T, heads, size) queries, keys or values, for the `kind` "q", "k" or "v"."""
    heads = _project(getattr(attention, f"{kind}_proj"), inputs).view(len(inputs), -1, attention.head_dim)
    return getattr(attention, f"{kind}_norm")(heads) if hasattr(attention, f"{kind}_norm") else heads


def _rotated(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, dims=-1), signed_sin)


def _project(module: Any, inputs: Tensor) -> Tensor:
    """Apply a linear layer, adding LoRA in place. PEFT writes the whole output three more times, in fp32."""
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
