"""Scoring a tuned model with the starting model's weights put back in one part of it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from alignment_lab.errors import LabError
from alignment_lab.hashing import digest
from alignment_lab.models.loading import Model
from alignment_lab.models.local import LocalScorer
from alignment_lab.models.parts import Modules, Part
from alignment_lab.models.saved_adapters import SavedAdapter

# What the families of transformers call a layer's children. Its norms are put back only with the whole layer.
_CHILDREN = {
    "attention": re.compile(r"(\w+_)?(attn|attention)"),
    "mlp": re.compile(r"(\w+_)?(mlp|moe)|feed_forward|ffn|fc[12]"),
}


def whole_parts(model: Model) -> list[Part]:
    """List all of a model's layers as one part, then their attention and their MLPs if it has those."""
    layers = _layers(model.skeleton())
    kinds: list[Modules] = ["all", "attention", "mlp"]
    parts = (Part(tuple(range(len(layers))), kind) for kind in kinds)
    return [part for part in parts if _paths(layers, part)]


class RevertedScorer(LocalScorer):
    """A `Scorer` for `tuned`, with one part as it is in `start`."""

    def __init__(self, tuned: LocalScorer, start: LocalScorer, part: Part) -> None:
        super().__init__(tuned.model, tuned.adapter)
        self._tuned, self._start, self._part = tuned, start, part

    @cached_property
    def weights(self) -> str:
        return self._tuned.weights

    @cached_property
    def adapter_digest(self) -> str | None:
        source = digest(self._start.weights, self._start.adapter_digest)
        return f"{self._tuned.adapter_digest} with {self._part} from {source}"

    @contextmanager
    def loaded(self) -> Iterator[None]:
        only_adds = self.adapter and not self._start.adapter and not SavedAdapter(self.adapter).changes_base
        with self._with_adapter_off() if only_adds else self._with_modules_replaced():
            yield

    @contextmanager
    def _with_adapter_off(self) -> Iterator[None]:
        """Switch the adapter off in the part. The base's weights are already there, and stay loaded."""
        with super().loaded():
            layers = _layers(self._module)
            for path in _paths(layers, self._part):
                for module in layers.get_submodule(path).modules():
                    if isinstance(module, BaseTunerLayer):
                        module.enable_adapters(False)
            yield

    @contextmanager
    def _with_modules_replaced(self) -> Iterator[None]:
        """Load the start, keep only the part, and then load the tuned model.

        Copying tensors from the start's files would be quicker. But transformers renames, fuses and
        quantises weights as it loads them, so only loaded modules are sure to correspond.
        """
        count, originals = self._take_from_start()
        try:
            with super().loaded():
                _put_back(_layers(self._module), count, originals)
                yield
        finally:
            self.model.release()

    def _take_from_start(self) -> tuple[int, dict[str, nn.Module]]:
        """Return the start's number of layers and the part's modules, and free the rest of it."""
        self.model.release()
        with self._start.model.for_scoring(self._start.adapter) as module:
            layers = _layers(module)
            count, taken = len(layers), {}
            for path in _paths(layers, self._part):
                taken[path] = layers.get_submodule(path)
                layers.set_submodule(path, nn.Identity())  # or unloading would strip its adapter
        del module, layers
        self._start.model.release()
        return count, taken


def _put_back(layers: nn.ModuleList, count: int, originals: dict[str, nn.Module]) -> None:
    if len(layers) != count:
        raise LabError(
            "The fine-tune has other layers than its start, so none can be put back. Drop --locate."
        )
    for path, original in originals.items():
        layers.set_submodule(path, original)


def _layers(module: Any) -> nn.ModuleList:
    """Find the stack of layers, which is the largest list of modules in the language model."""
    lists = [each for each in module.get_decoder().modules() if isinstance(each, nn.ModuleList)]
    if not lists:
        raise LabError(f"{type(module).__name__} has no list of layers to put back. Leave out --locate.")
    return max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters()))


def _paths(layers: nn.ModuleList, part: Part) -> list[str]:
    """Name the part's modules, as seen from the stack of layers."""
    if part.modules == "all":
        return [str(index) for index in part.layers]
    return [
        f"{index}.{name}"
        for index in part.layers
        for name, _ in layers[index].named_children()
        if _CHILDREN[part.modules].fullmatch(name) and "norm" not in name
    ]
