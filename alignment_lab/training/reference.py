"""The starting model's log-probabilities of DPO responses, computed once for all variants."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from transformers import PreTrainedModel

from alignment_lab.data_gen.masking import TokenRow
from alignment_lab.models.budget import TokenBudget
from alignment_lab.models.fast.forward import next_token_logits
from alignment_lab.models.fast.prefix_tree import Ints

# Rows computed at a time. More fill the model's rows better, but are wasted if training stops early.
_ROWS_AHEAD = 32


class Reference:
    """`variants` holds each DPO scheme's rows in training order; row i has one prompt in all of them.

    Rows are computed when training first reaches them. Their prompts are most of the work, so one pass
    serves every variant's responses.
    """

    def __init__(self, variants: Sequence[Sequence[TokenRow]]) -> None:
        self._variants = variants
        self._reached = 0
        self._known: dict[tuple[bytes, int], float] = {}

    def logprobs(
        self,
        network: PreTrainedModel,
        budget: TokenBudget,
        as_started: Callable[[], AbstractContextManager[object]],
        contexts: Sequence[Ints],
        tokens: Ints,
    ) -> list[float]:
        """Of each token after its context. Inside `as_started()`, `network` must be the reference model."""
        keys = [(context.tobytes(), token) for context, token in zip(contexts, tokens.tolist(), strict=True)]
        while self._reached < max(map(len, self._variants)) and any(key not in self._known for key in keys):
            with as_started():
                budget.fit(lambda: self._compute_next_rows(network, budget.tokens))
        return [self._known[key] for key in keys]

    @torch.no_grad()
    def _compute_next_rows(self, network: PreTrainedModel, budget: int) -> None:
        wanted = {}
        for rows in self._variants:
            for row in rows[self._reached : self._reached + _ROWS_AHEAD]:
                for response in (row["chosen_ids"], row["rejected_ids"]):
                    ids = np.array(row["prompt_ids"] + response, dtype=np.int64)
                    for length, token in enumerate(response, len(row["prompt_ids"])):
                        wanted[ids[:length].tobytes(), token] = ids[:length]
        keys = [key for key in wanted if key not in self._known]
        for indices, logits in next_token_logits(network, [wanted[key] for key in keys], budget):
            found = [keys[index] for index in indices]
            values = logits.log_softmax(dim=-1)[range(len(found)), [token for _, token in found]]
            self._known.update(zip(found, values.tolist(), strict=True))
        self._reached += _ROWS_AHEAD
