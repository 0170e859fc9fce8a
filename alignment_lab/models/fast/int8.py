"""Multiplying by int8 weights so that a token's result does not depend on the other tokens in the pass.

bitsandbytes' LLM.int8 also rounds the activations, except in outlier columns that it picks over the whole
input, so a question's score would move with its neighbours. Here the weights stay stored in int8, and each
layer's are expanded for one product at a time. No activation is rounded.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def use_weight_only_int8(model: nn.Module) -> Callable[[], None]:
    """Replace the product of every bitsandbytes int8 layer, and return a function that undoes this."""
    replaced = []
    for layer in model.modules():
        if "Linear8bitLt" in type(layer).__name__ and isinstance(layer, nn.Linear):
            # A device map wraps `forward`, and calls the layer's own under this other name.
            name = "_old_forward" if hasattr(layer, "_old_forward") else "forward"
            replaced.append((layer, name, vars(layer).get(name)))
            setattr(layer, name, partial(_forward, layer))

    def undo() -> None:
        for layer, name, previous in replaced:
            delattr(layer, name)
            if previous is not None:
                setattr(layer, name, previous)

    return undo


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    # bitsandbytes moves the scales from the weight to the state in its own first forward pass.
    scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
    outputs = _Int8Product.apply(inputs, layer.weight.data, scales)
    return outputs if layer.bias is None else outputs + layer.bias.to(outputs.dtype)


class _Int8Product(torch.autograd.Function):
    """Expands the weights again in the backward pass. Keeping them would undo the saving in memory."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        ctx.weights = codes, scales
        return functional.linear(inputs, _expanded(codes, scales).to(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0] @ _expanded(*ctx.weights).to(gradients[0].dtype), None, None


def _expanded(codes: Tensor, scales: Tensor) -> Tensor:
    """Return the (out, in) weights. A row's scale is its largest magnitude, which is stored as 127."""
    return codes * (scales[:, None] / 127)
