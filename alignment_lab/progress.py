"""What a command says while it works. All of it goes to stderr, so that stdout holds only the result."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from alignment_lab import distributed

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n:.0f}/{total} {unit}, {remaining} left"
_LOG_SECONDS = 30

Advance = Callable[[float], object]


def say(message: str) -> None:
    if distributed.is_main():
        tqdm.write(message, file=sys.stderr)


@contextmanager
def progress(label: str, total: int, unit: str) -> Iterator[Advance]:
    """A bar with the time left. In a log file, where a bar cannot redraw, a line every half minute."""
    start = last_line = time.monotonic()
    done = 0.0
    on_terminal = sys.stderr.isatty() and distributed.is_main()

    def advance(amount: float) -> None:
        nonlocal done, last_line
        amount = min(amount, total - done)
        done += amount
        bar.update(amount)
        now = time.monotonic()
        if not on_terminal and now - last_line > _LOG_SECONDS:
            last_line = now
            say(
                tqdm.format_meter(
                    done, total, now - start, prefix=label, unit=unit, bar_format=_BAR, ascii=True
                )
            )

    with tqdm(
        total=total,
        desc=label,
        unit=unit,
        bar_format=_BAR,
        leave=False,
        smoothing=0.05,
        disable=not on_terminal,
    ) as bar:
        yield advance
    say(f"{label} {done:.0f} {unit} in {tqdm.format_interval(time.monotonic() - start)}")
