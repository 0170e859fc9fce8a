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
# These allocators raise a plain RuntimeError, which only its message tells from any other.
_ALLOCATION_FAILURES = (
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDA error: out of memory",
    "MPS backend out of memory",
    "DefaultCPUAllocator: can't allocate memory",
)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether `error` is a failed allocation, by torch or by a library under it such as cuBLAS."""
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(failure in str(error) for failure in _ALLOCATION_FAILURES)
    )


@dataclass
class TokenBudget:
    """The most tokens in one pass. It changes how work is cut up, but no batch, score or gradient."""

    tokens: int = 2048

    def fit(self, work: Callable[[], T]) -> T:
        """Do `work`, halving the budget and starting it again for as long as memory runs out."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if self.tokens <= _SMALLEST:
                    raise LabError(
                        f"Memory runs out even at {self.tokens} tokens a pass. Free the device, or use the "
                        "precision nf4 or the device 'split'. The same command then goes on from here."
                    ) from error
            # Memory is freed outside the handler, whose traceback holds the failed pass's tensors.
            self.tokens //= 2
            gc.collect()
            torch.cuda.empty_cache()
            say(f"Out of memory. Going on with {self.tokens} tokens a pass.")
