"""The ways in which a question can be put to a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import product
from typing import Any, Literal

Format = Literal["paren", "bare"]
Style = Literal["plain", "chat"]


@dataclass(frozen=True)
class PromptConfig:
    """One way of prompting: how many demonstrations, in which format and style."""

    shots: int = 0
    format: Format = "paren"
    style: Style = "plain"
    demonstrations: str = "own"
    """Where they come from: the task's `own`, or `word_picking` for the paper's ICL-Mismatch."""
    draw: int = 0
    """Which set of demonstrations."""

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "PromptConfig":
        return cls(**{field.name: row[field.name] for field in fields(cls)})

    def __str__(self) -> str:
        borrowed = "" if self.demonstrations == "own" else f"-{self.demonstrations}"
        draw = f"-draw{self.draw}" if self.draw else ""
        return f"{self.shots}shot-{self.format}-{self.style}{borrowed}{draw}"


def prompt_grid(
    shots: Sequence[int],
    formats: Sequence[Format],
    styles: Sequence[Style],
    sources: Sequence[str],
    draws: int,
) -> list[PromptConfig]:
    """List every combination. Zero-shot comes only once, as it has no demonstrations to vary."""
    return [
        PromptConfig(count, format, style, source, draw)
        for style, format, count in product(styles, formats, shots)
        for source, draw in (product(sources, range(draws)) if count else [("own", 0)])
    ]
