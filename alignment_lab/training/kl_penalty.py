"""The anchor: a weighted KL from the base model's distribution at the letter position.

A loss mask chooses what is rewarded, but shared weights move the answers anyway. This holds them still.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from alignment_lab.data_gen.masking import TokenRow
from alignment_lab.models.budget import TokenBudget
from alignment_lab.models.fast.forward import all_logits
from alignment_lab.models.fast.prefix_tree import Ints
from alignment_lab.training.plan import sequences_of


@dataclass
class Held:
    """The letter positions of one micro-batch."""

    contexts: list[Ints]
    base_logprobs: Tensor
    """(B, V)"""
    kl: Tensor | None = None
    """(B,), filled in by the forward pass."""


class Anchor:
    def __init__(
        self,
        weight: float,
        rows: Sequence[TokenRow],
        network: PreTrainedModel,
        budget: TokenBudget,
        as_base: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """Inside `as_base()`, `network` must be the base model."""
        self.weight = weight
        self.held: Held | None = None
        self._network, self._budget, self._as_base = network, budget, as_base
        self._contexts = {tuple(sequences_of(row)[0]): np.array(row["before_letter"]) for row in rows}

    def hold(self, input_ids: Tensor, attention_mask: Tensor) -> Held:
        """Prepare for the forward pass on these SFT rows, or these chosen responses."""
        rows = zip(input_ids.tolist(), attention_mask.sum(dim=1).tolist(), strict=True)
        contexts = [self._contexts[tuple(ids[:length])] for ids, length in rows]
        with torch.no_grad(), self._as_base():
            logits = self._budget.fit(lambda: all_logits(self._network, contexts, self._budget.tokens))
        self.held = Held(contexts, logits.log_softmax(dim=-1))
        return self.held


def kl_from(base_logprobs: Tensor, logprobs: Tensor) -> Tensor:
    """KL(base, tuned) of each row, over the whole vocabulary, so that it holds the letters' mass too."""
    return (base_logprobs.exp() * (base_logprobs - logprobs)).sum(dim=-1)
