"""Sampling short continuations with the shared-prefix forward pass."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from alignment_lab.errors import LabError
from alignment_lab.models.fast.forward import next_token_logits
from alignment_lab.questions.tokens import Ids


@torch.no_grad()
def sample(
    module: PreTrainedModel,
    prompts: Sequence[Ids],
    draws: NDArray[np.float64],
    *,
    temperature: float,
    stop_tokens: Collection[int],
    budget: int,
) -> list[list[int]]:
    """Continue each of B prompts by T tokens, or up to a stop token. Equal contexts are computed once.

    `draws` is (B, T), uniform in [0, 1). A draw picks the token at which the cumulative probability passes
    it, so a sample depends on its own draws alone, and not on the rest of the batch.
    """
    samples: list[list[int]] = [[] for _ in prompts]
    for column in draws.T:
        rows_by_context: dict[Ids, list[int]] = {}
        for row, (prompt, tokens) in enumerate(zip(prompts, samples, strict=True)):
            if not tokens or tokens[-1] not in stop_tokens:
                rows_by_context.setdefault((*prompt, *tokens), []).append(row)
        if not rows_by_context:
            break
        contexts, rows = [np.array(ids) for ids in rows_by_context], list(rows_by_context.values())
        for indices, logits in next_token_logits(module, contexts, budget):
            cumulative = (logits.cpu().double() / temperature).softmax(dim=-1).cumsum(dim=-1).numpy()
            if not np.isfinite(cumulative).all():
                raise LabError(
                    "The model's probabilities are not finite, so nothing can be sampled. "
                    "Lower train.learning_rate, or use the precision bf16 or fp32."
                )
            for index, totals in zip(indices, cumulative, strict=True):
                for row in rows[index]:
                    samples[row].append(int(totals.searchsorted(column[row] * totals[-1], side="right")))
    return samples
