"""A part of a model whose weights can be put back. Importing this does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, Self

Modules = Literal["all", "attention", "mlp"]


@dataclass(frozen=True)
class Part:
    """Some consecutive layers, numbered from 0: whole, or only their attention or their MLPs."""

    layers: tuple[int, ...]
    modules: Modules = "all"

    def __str__(self) -> str:
        first, last = self.layers[0], self.layers[-1]
        span = f"layer {first}" if first == last else f"layers {first}-{last}"
        kinds = {"attention": "attention", "mlp": "MLP" if first == last else "MLPs"}
        return span if self.modules == "all" else f"{kinds[self.modules]} of {span}"

    def split(self, count: int) -> list["Part"]:
        """Cut the layers into `count` groups of about equal size, or into single layers if they are fewer."""
        edges = sorted({len(self.layers) * index // count for index in range(count + 1)})
        return [Part(self.layers[start:end], self.modules) for start, end in pairwise(edges)]

    def to_json(self) -> dict[str, Any]:
        return {"layers": list(self.layers), "modules": self.modules}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(tuple(stored["layers"]), stored["modules"])
