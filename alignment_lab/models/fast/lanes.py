"""Two rows at a time on a CPU, each on half of the cores.

While one thread runs Python or a small operation, the other multiplies, and no core waits for another at
the end of each operation. That saves about 5% of the time on a quiet machine, and more on a shared one.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, product

import torch


def lane_count(device: torch.device) -> int:
    """Autograd and autocast keep their state for each thread, so with either there is one lane."""
    is_plain = device.type == "cpu" and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    return 2 if is_plain and torch.get_num_threads() % 2 == 0 else 1


def in_lanes(step: Callable[[int, int], None], rows: int, layers: int, lanes: int) -> None:
    """Call `step(row, layer)` for every pair, after the row's previous layer and the layer's previous row."""
    if lanes == 1 or rows == 1:
        for row, layer in product(range(rows), range(layers)):
            step(row, layer)
        return
    done: Sequence[Sequence[Future[None]]] = [[Future() for _ in range(layers)] for _ in range(rows)]

    @torch.no_grad()
    def run(row: int) -> None:
        for layer in range(layers):
            if row:
                done[row - 1][layer].result()
            step(row, layer)
            done[row][layer].set_result(None)

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(lanes, initializer=torch.set_num_threads, initargs=(threads // lanes,)) as pool:
        try:
            list(pool.map(run, range(rows)))
        finally:
            for each in chain(*done):  # After an error or Ctrl-C, this ends the lanes within one layer.
                each.cancel()
            pool.shutdown()
            torch.set_num_threads(threads)  # Or threads that start later would get a lane's share.
