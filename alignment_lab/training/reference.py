"""The reference model's log-probabilities of responses, computed once for all jobs that share it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from transformers import PreTrainedModel

from alignment_lab.models.budget import TokenBudget
from alignment_lab.models.fast.forward import next_token_logits
from alignment_lab.models.fast.prefix_tree import Ints
from alignment_lab.training.objectives.base import TokenRow

# Rows computed at a time. More make fuller passes, but are wasted if training stops early.
_ROWS_AHEAD = 32


class Reference:
    """A cache of the log-probabilities that the model gave before training.

    Rows are computed when training first reaches them. Row i has the same prompt in every job, and the
    prompt is most of the work, so one pass computes the responses of all the jobs.
    """

    def __init__(
        self, module: PreTrainedModel, budget: TokenBudget, rows_by_job: Sequence[Sequence[TokenRow]]
    ) -> None:
        self._module, self._budget, self._rows_by_job = module, budget, rows_by_job
        self._rows_done = 0
        self._known: dict[tuple[bytes, int], float] = {}

    def logprobs(
        self,
        as_reference: Callable[[], AbstractContextManager[object]],
        contexts: Sequence[Ints],
        tokens: Ints,
    ) -> list[float]:
        """Return the log-probability of each token after its context.

        Inside `as_reference()`, the model must compute as it did before training.
        """
        keys = [(context.tobytes(), token) for context, token in zip(contexts, tokens.tolist(), strict=True)]
        all_rows = max(map(len, self._rows_by_job))
        while self._rows_done < all_rows and any(key not in self._known for key in keys):
            with as_reference():
                self._budget.fit(self._compute_next_rows)
        return [self._known[key] for key in keys]

    @torch.no_grad()
    def _compute_next_rows(self) -> None:
        contexts = {}
        for rows in self._rows_by_job:
            for row in rows[self._rows_done : self._rows_done + _ROWS_AHEAD]:
                for sequence in row.sequences():
                    ids = np.array(sequence, dtype=np.int64)
                    for length in range(len(row.prompt), len(sequence)):
                        contexts[ids[:length].tobytes(), sequence[length]] = ids[:length]
        keys = [key for key in contexts if key not in self._known]
        passes = next_token_logits(self._module, [contexts[key] for key in keys], self._budget.tokens)
        for indices, logits in passes:
            found = [keys[index] for index in indices]
            values = logits.log_softmax(dim=-1)[range(len(found)), [token for _, token in found]]
            self._known.update(zip(found, values.tolist(), strict=True))
        self._rows_done += _ROWS_AHEAD
