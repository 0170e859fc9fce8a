"""A starting model's next-token distributions, kept in about two bytes for each token of the vocabulary."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load, save
from torch import Tensor

from alignment_lab.hashing import digest
from alignment_lab.storage import write_bytes

_EXACT_TOKENS = 1024


@dataclass(frozen=True)
class StoredDistributions:
    """N distributions on the CPU, as log-probabilities less the largest of each.

    The K likeliest tokens, which carry nearly all the probability, stay in fp32. The others are in fp16.
    """

    rounded: Tensor
    """(N, V)"""
    top_tokens: Tensor
    """(N, K)"""
    top_values: Tensor
    """(N, K)"""

    @classmethod
    def of(cls, chunks: Iterable[Tensor]) -> Self:
        """Compress (C, V) chunks of log-probabilities, one at a time."""
        parts = []
        for logprobs in chunks:
            shifted = (logprobs - logprobs.amax(dim=-1, keepdim=True)).cpu()
            top = shifted.topk(min(_EXACT_TOKENS, shifted.shape[-1]))
            rounded = shifted.clamp(min=torch.finfo(torch.float16).min).half()
            parts.append((rounded, top.indices.int(), top.values))
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    @classmethod
    def load(cls, path: Path, expected_digest: str) -> Self | None:
        """Read what `save` wrote. Return None if the file is missing, or has any other content."""
        content = path.read_bytes() if path.is_file() else b""
        return cls(**load(content)) if digest(content) == expected_digest else None

    def save(self, path: Path) -> None:
        write_bytes(path, save(vars(self)))

    def digest(self) -> str:
        """Return the digest of the file that `save` writes."""
        return digest(save(vars(self)))

    def logprobs(self, rows: Sequence[int]) -> Tensor:
        """Return some of the distributions as (B, V) log-probabilities in fp32."""
        values = self.rounded[rows].float().scatter(1, self.top_tokens[rows].long(), self.top_values[rows])
        return values.log_softmax(dim=-1)
