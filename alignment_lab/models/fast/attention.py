"""Attention within a prefix tree, in blocks of queries that meet only the keys that they can see."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from alignment_lab.models.fast.linear import frozen_product, has_onednn

# Queries that attend together. Fewer waste less on keys that they cannot see, but leave a GPU half idle.
BLOCK_QUERIES = {"cpu": 96, "cuda": 512}
_KEY_MULTIPLE = 16  # or CUDA's kernel pads a copy of the mask, and oneDNN compiles for many more shapes
_LEAST_HEAD_SCORES = 50_000  # with fewer, a call to oneDNN for each head costs more than it saves


@dataclass(frozen=True)
class Block:
    """Some consecutive queries of a row."""

    keys: Tensor
    """(S,): the indices of the keys that any of them sees."""
    mask: Tensor
    """(Q x G, S): what is added to the scores, for each query and each of the G heads that share a key."""
    unmasked: int
    """How many of the first keys all of them see. In a few-shot prompt that is most keys."""


def blocks_of(visible: NDArray[np.bool_], groups: int, like: Tensor) -> list[Block]:
    """Cut a row's queries into blocks. `visible` says which keys each query sees."""
    size, device, zero = BLOCK_QUERIES[like.device.type], like.device, like.new_zeros(())
    # A copy to a GPU waits for it to finish the previous row, so the work that can overlap comes first.
    narrowed = [_narrowed(visible[start : start + size]) for start in range(0, len(visible), size)]
    return [
        Block(
            keys=torch.as_tensor(keys, device=device),
            mask=torch.where(torch.as_tensor(sees.repeat(groups, 0), device=device), zero, -torch.inf),
            unmasked=int(sees.all(axis=0).argmin()),
        )
        for keys, sees in narrowed
    ]


def _narrowed(visible: NDArray[np.bool_]) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Return the keys that any of these queries sees, and which query sees each of those."""
    keys = np.flatnonzero(visible.any(axis=0))
    padding = (0, -len(keys) % _KEY_MULTIPLE)
    return np.pad(keys, padding), np.pad(visible.take(keys, axis=1), [(0, 0), padding])


def attend(queries: Tensor, keys: Tensor, values: Tensor, blocks: list[Block], scale: float) -> Tensor:
    """Mix the (K, S, D) values for (T, H, D) queries, and return (T, H x D).

    The H / K query heads that share a key head are stacked as more queries, so no key is repeated.
    """
    count, _, size = queries.shape
    stacked = queries.view(count, len(keys), -1, size).transpose(0, 1).flatten(1, 2)
    kernel = _written_out if has_onednn(queries) else _fused
    mixed = [
        kernel(part, keys.index_select(1, block.keys), values.index_select(1, block.keys), block, scale)
        for part, block in zip(stacked.split([len(block.mask) for block in blocks], 1), blocks, strict=True)
    ]
    return torch.cat(mixed, dim=1).view(len(keys), count, -1).transpose(0, 1).flatten(1)


def _fused(queries: Tensor, keys: Tensor, values: Tensor, block: Block, scale: float) -> Tensor:
    inputs = queries[None], keys[None], values[None]
    return functional.scaled_dot_product_attention(*inputs, block.mask, scale=scale)[0]


def _written_out(queries: Tensor, keys: Tensor, values: Tensor, block: Block, scale: float) -> Tensor:
    """Multiply with oneDNN. torch's fused kernel for CPUs uses MKL, which takes over twice as long."""

    def weights(scores: Tensor) -> Tensor:
        first = 0 if scores.requires_grad else block.unmasked  # autograd would copy all around a slice
        (scores[..., first:] if first else scores).add_(block.mask[:, first:])
        return scores.softmax(dim=-1)

    queries = queries * scale
    if queries.dtype != torch.float32 or torch.is_grad_enabled() or block.mask.numel() < _LEAST_HEAD_SCORES:
        return weights(queries @ keys.mT) @ values
    heads = zip(queries, keys, values, strict=True)  # torch has no batched product on oneDNN in fp32
    return torch.stack([frozen_product(weights(frozen_product(q, k)), v.T) for q, k, v in heads])
