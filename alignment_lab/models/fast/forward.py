"""Computing the next-token logits after many contexts that share prefixes."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache, PreTrainedModel

from alignment_lab.models.fast import llama
from alignment_lab.models.fast.architectures import continuing_length, fixed_rope_length, sharing_length
from alignment_lab.models.fast.batches import (
    Batch,
    Branch,
    batch_of,
    batches_of,
    branches_of,
    find_forks,
    trunk_of,
)
from alignment_lab.models.fast.linear import fast_products, in_fp32
from alignment_lab.models.fast.masks import Ancestry, tree_mask
from alignment_lab.models.fast.prefix_tree import Ints, PrefixTree

# Longer rows multiply matrices more efficiently, but attention within a row costs the square of its length.
_CPU_ROW_TOKENS = 512
# A hybrid's shared prefix needs a pass of its own, which pays if it saves this share of a full pass's tokens.
_LEAST_SAVING = 0.25
# Each row of a hybrid's batch has a copy of the cache. These limit the rows, and the prefixes' tokens in all.
MOST_CACHE_COPIES, MOST_CACHED_BUDGETS = 32, 8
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
    share, longest = _way_to_share(model)
    shared = lengths <= (longest if path_of(model) is ForwardPath.SHARED else 0)
    rescaled = lengths > fixed_rope_length(model.config)
    for run, chosen in ((share, shared), (_plain_rows, ~shared & ~rescaled), (_plain_rows, rescaled)):
        members = np.flatnonzero(chosen)
        if len(members):
            for indices, logits in run(model, [contexts[i] for i in members], budget):
                yield members[indices], logits


def all_logits(model: PreTrainedModel, contexts: Sequence[Ints], budget: int) -> Tensor:
    """Return the (N, V) logits in the order of `contexts`, which must be few enough to fit in memory."""
    logits, rows = distinct_logits(model, contexts, budget)
    return rows_of(logits, rows)


def distinct_logits(model: PreTrainedModel, contexts: Sequence[Ints], budget: int) -> tuple[Tensor, Ints]:
    """Return one row of logits for each distinct context, and the row of every context."""
    distinct = {context.tobytes(): context for context in contexts}
    indices, chunks = zip(*next_token_logits(model, list(distinct.values()), budget), strict=True)
    rows = dict(zip(distinct, np.argsort(np.concatenate(indices)), strict=True))
    logits = torch.cat(chunks) if chunks[1:] else chunks[0]
    return logits, np.array([rows[context.tobytes()] for context in contexts])


def rows_of(logits: Tensor, rows: Ints) -> Tensor:
    """Not `logits[rows]`, whose backward pass adds up a repeated row in an order that varies between runs."""
    return logits.index_select(0, torch.as_tensor(rows, device=logits.device))


def masked_logits(
    model: PreTrainedModel, tokens: Ints, ancestry: Ancestry, columns: Ints, cache: DynamicCache | None
) -> Tensor:
    """Run `tokens` as one row under a tree mask, adding them to `cache`. Return the logits at `columns`."""
    return _logits_at(
        model,
        (np.zeros_like(columns), columns),
        cache,
        input_ids=_long(tokens[None], model),
        position_ids=_long(ancestry.new_positions[None], model),
        attention_mask=tree_mask(model, ancestry),
    )


def _way_to_share(model: PreTrainedModel) -> tuple[Callable[..., Iterator[Chunk]], int]:
    """Return the function that shares this model's prefixes, and the longest context that it takes."""
    if not llama.applies(model) and _checkpoints_layers(model):
        return _plain_rows, 0
    # A hybrid overwrites its cached state in place, so gradients cannot be relied on to pass through it.
    if (longest := continuing_length(model)) and not torch.is_grad_enabled():
        return _hybrid_rows, longest
    return _tree_rows, sharing_length(model)


def _checkpoints_layers(model: PreTrainedModel) -> bool:
    """Tell whether layers are computed again in the backward pass, which makes them ignore the cache."""
    return model.training and any(getattr(each, "gradient_checkpointing", False) for each in model.modules())


def _row_tokens(model: PreTrainedModel, budget: int) -> int:
    return min(budget, _CPU_ROW_TOKENS) if model.device.type == "cpu" else budget


def _tree_rows(model: PreTrainedModel, contexts: Sequence[Ints], budget: int) -> Iterator[Chunk]:
    """Compute each distinct token once. A row finds its ancestors' keys and values in the cache."""
    run = _direct_rows if llama.applies(model) else _masked_rows
    return run(model, PrefixTree(contexts), budget)


def _direct_rows(model: PreTrainedModel, tree: PrefixTree, budget: int) -> Iterator[Chunk]:
    states = llama.final_states(model, tree, _row_tokens(model, budget), budget)
    while True:
        with sdpa_kernel(_ATTENTION_KERNELS):  # not held across a yield, as it is the whole process's
            ending = next(states, None)
        if ending is None:
            return
        yield ending[0], in_fp32(model.get_output_embeddings(), ending[1])


def _masked_rows(model: PreTrainedModel, tree: PrefixTree, budget: int) -> Iterator[Chunk]:
    row_tokens = _row_tokens(model, budget)
    cache = DynamicCache() if len(tree.tokens) > row_tokens else None
    for row in tree.rows(row_tokens):
        ancestry = Ancestry(row.seen_positions, row.visible)
        logits = masked_logits(model, row.tokens, ancestry, row.columns, cache)
        for layer in cache.layers if cache is not None else ():
            kept = torch.as_tensor(row.kept, device=layer.keys.device)
            layer.keys, layer.values = layer.keys.index_select(2, kept), layer.values.index_select(2, kept)
        if len(row.contexts):
            yield row.contexts, logits


def _hybrid_rows(model: PreTrainedModel, contexts: Sequence[Ints], budget: int) -> Iterator[Chunk]:
    """Compute a shared prefix once, and continue each of its branches from a copy of the model's cache."""
    row_tokens = _row_tokens(model, budget)

    def continue_from(cache: DynamicCache, start: int, branches: list[Branch]) -> Iterator[Chunk]:
        forks, rest = find_forks(branches, start, int(_LEAST_SAVING * row_tokens))
        most_rows = min(MOST_CACHE_COPIES, MOST_CACHED_BUDGETS * budget // max(start, 1))
        for batch in batches_of(rest, start, row_tokens, most_rows):
            yield batch.contexts, _continued(model, cache, start, batch)[0]
        for fork in forks:
            trunk = trunk_of(fork)
            batch = batch_of([trunk], start)
            logits, longer_cache = _continued(model, cache, start, batch)
            if len(batch.contexts):
                yield batch.contexts, logits
            yield from continue_from(longer_cache, len(trunk.tokens), fork)

    return continue_from(DynamicCache(config=model.config), 0, branches_of(contexts))


def _continued(
    model: PreTrainedModel, cache: DynamicCache, start: int, batch: Batch
) -> tuple[Tensor, DynamicCache]:
    """Run a batch after the `start` tokens in `cache`. Return its logits, and a new cache that holds both."""
    rows, width = batch.tokens.shape
    copy = deepcopy(cache)
    copy.reorder_cache(_long(np.zeros(rows, dtype=int), model))  # every row takes the one cached row
    positions = np.tile(start + np.arange(width), (rows, 1))
    inputs = {"input_ids": _long(batch.tokens, model), "position_ids": _long(positions, model)}
    return _logits_at(model, batch.places, copy, **inputs), copy


def _plain_rows(model: PreTrainedModel, contexts: Sequence[Ints], budget: int) -> Iterator[Chunk]:
    """Run ordinary padded batches."""
    for batch in batches_of(branches_of(contexts), 0, budget, most_rows=len(contexts)):
        inputs = {"input_ids": _long(batch.tokens, model), "attention_mask": _long(batch.is_real, model)}
        yield batch.contexts, _logits_at(model, batch.places, None, **inputs)


def _single_rows(model: PreTrainedModel, contexts: Sequence[Ints]) -> Iterator[Chunk]:
    for index, context in enumerate(contexts):
        logits = model(input_ids=_long(context[None], model), use_cache=False).logits
        yield np.array([index]), logits[0, -1:].to(torch.float32, copy=True)  # a view would keep all of them


def _logits_at(
    model: PreTrainedModel, places: tuple[Ints, Ints], cache: DynamicCache | None, **inputs: Any
) -> Tensor:
    """Run the model's own forward pass, with its head only at `places` (rows, columns) and in fp32.

    Narrowing the head from inside keeps whatever the model does to its logits: soft-capping, scaling.
    """
    if cache is not None:  # transformers renamed this argument within the range of versions that we support
        is_renamed = "cache" in inspect.signature(type(model).forward).parameters
        inputs["cache" if is_renamed else "past_key_values"] = cache
    head = model.get_output_embeddings()
    own_forward, full_forward = vars(head).get("forward"), head.forward
    narrowed = False

    def narrow_forward(hidden: Tensor) -> Tensor:
        nonlocal narrowed
        narrowed = True
        return in_fp32(full_forward, hidden[places][None])

    head.forward = narrow_forward
    try:
        with sdpa_kernel(_ATTENTION_KERNELS), fast_products(model.get_input_embeddings().weight):
            logits = model(**inputs, use_cache=cache is not None).logits
    finally:
        del head.forward
        if own_forward is not None:  # a device map hooks modules this way
            head.forward = own_forward
    return (logits[0] if narrowed else logits[places]).float()


def _long(values: np.ndarray, model: PreTrainedModel) -> Tensor:
    return torch.as_tensor(values, dtype=torch.long, device=model.device)
