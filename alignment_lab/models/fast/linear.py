"""How a model's linear layers are multiplied, where torch's default is too slow or too coarse."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def fast_products(device: torch.device) -> AbstractContextManager[object]:
    """Multiply frozen fp32 layers with oneDNN. torch's default, MKL, is half as fast on AMD's AVX-512."""
    applies = device.type == "cpu" and _AVX512 and not torch.is_autocast_enabled("cpu")
    return _Linear(_product) if applies else nullcontext()


def in_fp32(head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """Run the head in fp32. In half precision the logits of two letters often tie exactly."""

    def widened(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return _product(input.float(), weight.float(), None if bias is None else bias.float())

    with torch.autocast(hidden.device.type, enabled=False), _Linear(widened):
        return head(hidden).float()


def _product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    plain = all(
        type(each) in (Tensor, nn.Parameter) and each.is_cpu and each.dtype == torch.float32 and each.numel()
        for each in (input, weight)
    )
    trained = weight.requires_grad or (bias is not None and bias.requires_grad)
    if _AVX512 and plain and not (trained and torch.is_grad_enabled()) and torch.backends.mkldnn.enabled:
        return _OneDnn.apply(input, weight, bias)
    return functional.linear(input, weight, bias)


class _OneDnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _OneDnn.apply(gradients[0], ctx.weight.T, None), None, None


class _Linear(TorchFunctionMode):
    """Replaces torch's linear function with `product`. The modules themselves still run, with their hooks."""

    def __init__(self, product: Callable[..., Tensor]) -> None:
        self.product = product

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return (self.product if func is functional.linear else func)(*args, **(kwargs or {}))
