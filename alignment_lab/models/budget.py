"""How many tokens go through the model at a time, and what happens when memory runs out."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from alignment_lab.errors import LabError
from alignment_lab.progress import say

T = TypeVar("T")
_SMALLEST = 16


@dataclass
class TokenBudget:
    """It changes only how work is cut up. Batches, scores and gradients stay the same."""

    tokens: int = 2048

    def fit(self, work: Callable[[], T]) -> T:
        """Do `work`, halving the budget and starting it again for as long as memory runs out."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError as error:
                if self.tokens <= _SMALLEST:
                    raise LabError(
                        f"Memory runs out even at {self.tokens} tokens a pass. Free the device, or use the "
                        "precision nf4 or the device 'split'. The same command then goes on from here."
                    ) from error
            # Out here, where the traceback no longer holds the failed pass's tensors.
            self.tokens //= 2
            gc.collect()
            torch.cuda.empty_cache()
            say(f"Out of memory. Going on with {self.tokens} tokens a pass.")
