"""The KL penalty: a weighted KL(start, tuned) of the next token after given contexts.

A loss mask chooses what is rewarded, but shared weights move the answers anyway. A scheme's `anchor` and
`CalibrationGuard` hold them still with this penalty. It knows nothing of objectives or trainers.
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
    """Some contexts, and the starting model's distribution of the next token after each."""

    contexts: list[Ints]
    base_logprobs: Tensor
    """(B, V)"""

    @classmethod
    @torch.no_grad()
    def of(cls, module: PreTrainedModel, contexts: list[Ints], budget: TokenBudget) -> "KlTargets":
        """Take the distributions that `module` gives now."""
        logits = budget.fit(lambda: all_logits(module, contexts, budget.tokens))
        return cls(contexts, logits.log_softmax(dim=-1))

    def kl(self, logprobs: Tensor, indices: Ints) -> Tensor:
        """Return KL(start, tuned) for the contexts at `indices`, given the tuned model's `logprobs` there.

        The sum is over the whole vocabulary, so it also keeps the letters' total probability in place.
        """
        base = self.base_logprobs[indices].to(logprobs.device)
        return (base.exp() * (base - logprobs)).sum(dim=-1)


@dataclass(frozen=True)
class KlPenalty:
    """A scheme's anchor. The base model is at hand under the adapter, so no distribution is stored."""

    weight: float
    module: PreTrainedModel
    budget: TokenBudget
    as_base: Callable[[], AbstractContextManager[object]]
    """Inside this context, `module` must compute as the base model."""

    def targets(self, contexts: list[Ints]) -> KlTargets:
        """Run the base model on `contexts`, without gradients."""
        with self.as_base():
            return KlTargets.of(self.module, contexts, self.budget)
