"""Working as one of the processes that torchrun or accelerate launch started. Alone, all of it is a no-op.

Every process computes, and the main one alone writes to the run directory and to the terminal.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from alignment_lab.errors import LabError

T = TypeVar("T")


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if count() > 1 else 0


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main() -> bool:
    return rank() == 0


def join(device: str) -> None:
    """Meet the other processes, and take this process's GPU. Call it before anything collective."""
    if count() == 1:
        return
    if device in ("split", "mps"):
        raise LabError(f"The device '{device}' is for a single process. Start one, or use the device 'auto'.")
    import torch
    from accelerate import PartialState

    PartialState(cpu=device == "cpu" or not torch.cuda.is_available())
    _group()


def gathered(value: T) -> list[T]:
    """Each process's value, in order of rank."""
    if count() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, group=_group())
    return values


def on_main(work: Callable[[], T]) -> T:
    """Do `work` in the main process while the others wait, and give all of them its result or its error."""
    if count() == 1:
        return work()
    outcome: Any = None
    try:
        outcome = work() if is_main() else None
    except LabError as error:
        outcome = LabError(str(error))
    outcome = gathered(outcome)[0]
    if isinstance(outcome, LabError):
        raise outcome
    return outcome


@cache
def _group() -> Any:
    """Apart from the gradients' group, and patient: the main process may wait for another job's lock."""
    import torch.distributed as dist

    return dist.new_group(backend="gloo", timeout=timedelta(days=7))
