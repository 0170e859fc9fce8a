"""Computing the next-token logits after many contexts that share prefixes."""

import inspect
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache, PreTrainedModel

from alignment_lab.models.fast import llama
from alignment_lab.models.fast.architectures import fixed_rope_length, sharing_length
from alignment_lab.models.fast.linear import fast_products, in_fp32
from alignment_lab.models.fast.prefix_tree import Ints, PrefixTree

# Longer rows multiply matrices more efficiently, but attention within a row costs the square of its length.
_CPU_ROW_TOKENS = 512
# Not cuDNN's, which builds a graph for each shape, and nearly every row has a new one.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Chunk = tuple[Ints, Tensor]
"""Indices of C contexts, and the (C, V) fp32 logits that follow them."""


class ForwardPath(Enum):
    """The ways to compute logits, from the fastest to the one that relies least on a model's internals."""

    SHARED = auto()
    """Each distinct prefix is computed once, where the architecture allows it."""
    BATCHED = auto()
    """Padded batches go through the model's own forward pass, with the head run only where it is read."""
    SINGLE = auto()
    """Each context goes through the model's own forward pass by itself, with nothing changed."""


_paths: WeakKeyDictionary[torch.nn.Module, ForwardPath] = WeakKeyDictionary()


def path_of(model: PreTrainedModel) -> ForwardPath:
    return _paths.get(model, ForwardPath.SHARED)


def use_path(model: PreTrainedModel, path: ForwardPath) -> None:
    """Make all later scoring and training of `model` take `path`."""
    _paths[model] = path


def next_token_logits(model: PreTrainedModel, contexts: Sequence[Ints], budget: int) -> Iterator[Chunk]:
    """Yield every context once, in any order, with the logits that a plain forward pass ends on.

    At most `budget` tokens go through at a time, unless one plain row is longer. Gradients flow if
    they are enabled. The contexts share one dtype and none is empty.
    """
    if path_of(model) is ForwardPath.SINGLE:
        yield from _single_rows(model, contexts)
        return
    lengths = np.array([len(context) for context in contexts])
    shared = lengths <= (sharing_length(model) if path_of(model) is ForwardPath.SHARED else 0)
    rescaled = lengths > fixed_rope_length(model.config)
    for run, chosen in ((_tree_rows, shared), (_plain_rows, ~shared & ~rescaled), (_plain_rows, rescaled)):
        members = np.flatnonzero(chosen)
        if len(members):
            for indices, logits in run(model, [contexts[i] for i in members], budget):
                yield members[indices], logits


def all_logits(model: PreTrainedModel, contexts: Sequence[Ints], budget: int) -> Tensor:
    """Return the (N, V) logits in the order of `contexts`, which must be few enough to fit in memory."""
    indices, chunks = zip(*next_token_logits(model, contexts, budget), strict=True)
    return torch.cat(chunks)[np.argsort(np.concatenate(indices))]


def _tree_rows(model: PreTrainedModel, contexts: Sequence[Ints], budget: int) -> Iterator[Chunk]:
    """Compute each distinct token once. A row finds its ancestors' keys and values in the cache."""
    tree = PrefixTree(contexts)
    row_tokens = min(budget, _CPU_ROW_TOKENS) if model.device.type == "cpu" else budget
    return (_direct_rows if llama.applies(model) else _masked_rows)(model, tree, row_tokens)


def _direct_rows(model: PreTrainedModel, tree: PrefixTree, row_tokens: int) -> Iterator[Chunk]:
    rows = llama.final_states(model, tree.rows(row_tokens))
    while True:
        with sdpa_kernel(_ATTENTION_KERNELS):  # not held across a yield, as it is the whole process's
            row = next(rows, None)
        if row is None:
            return
        yield row[0], in_fp32(model.get_output_embeddings(), row[1])


def _masked_rows(model: PreTrainedModel, tree: PrefixTree, row_tokens: int) -> Iterator[Chunk]:
    cache = DynamicCache() if len(tree.tokens) > row_tokens else None
    # transformers renamed this argument within the range of versions that we support.
    cache_argument = (
        "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"
    )
    for row in tree.rows(row_tokens):
        # Additive, because eager attention would add a boolean mask to the scores and hide nothing.
        mask = torch.zeros(row.visible.shape, dtype=model.dtype, device=model.device)
        mask.masked_fill_(torch.as_tensor(~row.visible, device=model.device), torch.finfo(model.dtype).min)
        logits = _logits_at(
            model,
            (np.zeros_like(row.columns), row.columns),
            input_ids=_long(row.tokens[None], model),
            position_ids=_long(row.positions[None], model),
            attention_mask=mask[None, None],
            use_cache=cache is not None,
            **{cache_argument: cache},
        )
        for layer in cache.layers if cache is not None else ():
            kept = torch.as_tensor(row.kept, device=layer.keys.device)
            layer.keys, layer.values = layer.keys.index_select(2, kept), layer.values.index_select(2, kept)
        if len(row.contexts):
            yield row.contexts, logits


def _plain_rows(model: PreTrainedModel, contexts: Sequence[Ints], budget: int) -> Iterator[Chunk]:
    """Run ordinary batches, padded on the right, where a causal model cannot see the padding."""
    branches = sorted(PrefixTree(contexts).branches(), key=lambda branch: -len(contexts[branch[-1]]))
    start = 0
    while start < len(branches):
        width = len(contexts[branches[start][-1]])
        batch = branches[start : start + max(1, budget // width)]
        start += len(batch)
        tokens, mask = np.zeros((2, len(batch), width), dtype=int)
        for index, branch in enumerate(batch):
            longest = contexts[branch[-1]]
            tokens[index, : len(longest)], mask[index, : len(longest)] = longest, 1
        members = np.concatenate(batch)
        rows = np.repeat(np.arange(len(batch)), [len(branch) for branch in batch])
        columns = np.array([len(contexts[i]) - 1 for i in members])
        inputs = {"input_ids": _long(tokens, model), "attention_mask": _long(mask, model)}
        yield members, _logits_at(model, (rows, columns), **inputs, use_cache=False)


def _single_rows(model: PreTrainedModel, contexts: Sequence[Ints]) -> Iterator[Chunk]:
    for index, context in enumerate(contexts):
        logits = model(input_ids=_long(context[None], model), use_cache=False).logits
        yield np.array([index]), logits[0, -1:].to(torch.float32, copy=True)  # a view would keep all of them


def _logits_at(model: PreTrainedModel, places: tuple[Ints, Ints], **inputs: Any) -> Tensor:
    """Run the model's own forward pass, with its head only at `places` (rows, columns) and in fp32.

    Narrowing the head from inside keeps whatever the model does to its logits: soft-capping, scaling.
    """
    head = model.get_output_embeddings()
    own_forward, full_forward = vars(head).get("forward"), head.forward
    narrowed = False

    def narrow_forward(hidden: Tensor) -> Tensor:
        nonlocal narrowed
        narrowed = True
        return in_fp32(full_forward, hidden[places][None])

    head.forward = narrow_forward
    try:
        with sdpa_kernel(_ATTENTION_KERNELS), fast_products(model.device):
            logits = model(**inputs).logits
    finally:
        del head.forward
        if own_forward is not None:  # a device map hooks modules this way
            head.forward = own_forward
    return (logits[0] if narrowed else logits[places]).float()


def _long(values: Ints, model: PreTrainedModel) -> Tensor:
    return torch.as_tensor(values, dtype=torch.long, device=model.device)
