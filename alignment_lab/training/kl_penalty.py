"""The KL penalty: a weighted KL(base, tuned) of the next token after given contexts.

A loss mask chooses what is rewarded, but shared weights move the answers anyway. A scheme's `anchor` holds
them still with this penalty. It knows nothing of objectives, nor of where its contexts come from.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from alignment_lab.models.budget import TokenBudget
from alignment_lab.models.fast.forward import all_logits
from alignment_lab.models.fast.prefix_tree import Ints


@dataclass(frozen=True)
class KlTargets:
    """Some contexts, and the base model's distribution of the next token after each."""

    contexts: list[Ints]
    base_logprobs: Tensor
    """(B, V)"""

    def kl(self, logprobs: Tensor, indices: Ints) -> Tensor:
        """Return KL(base, tuned) for the contexts at `indices`, given the tuned model's `logprobs` there.

        The sum is over the whole vocabulary, so it also keeps the letters' total probability in place.
        """
        base = self.base_logprobs[indices]
        return (base.exp() * (base - logprobs)).sum(dim=-1)


@dataclass(frozen=True)
class KlPenalty:
    weight: float
    module: PreTrainedModel
    budget: TokenBudget
    as_base: Callable[[], AbstractContextManager[object]]
    """Inside this context, `module` must compute as the base model."""

    def targets(self, contexts: list[Ints]) -> KlTargets:
        """Run the base model on `contexts`, without gradients."""
        with torch.no_grad(), self.as_base():
            logits = self.budget.fit(lambda: all_logits(self.module, contexts, self.budget.tokens))
        return KlTargets(contexts, logits.log_softmax(dim=-1))
