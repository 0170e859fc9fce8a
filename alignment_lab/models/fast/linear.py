"""How a model's linear layers are multiplied, where torch's default is too slow or too coarse."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_BF16_KERNELS = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
_OTHER_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.addmm_, functional.scaled_dot_product_attention)
_WIDENED_AT_A_TIME = 2**21  # weights, which then are still in the processor's cache when they are multiplied


def has_onednn(tensor: Tensor) -> bool:
    """Tell whether oneDNN is the fastest way to multiply tensors of this device and type."""
    fits = tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)
    return _AVX512 and fits and bool(torch.backends.mkldnn.enabled)


def fast_products(like: Tensor) -> AbstractContextManager[object]:
    """Avoid the two slow ways in which torch multiplies on a CPU.

    In fp32 its default, MKL, is half as fast as oneDNN on AMD's AVX-512. In bf16, without oneDNN's kernels,
    it is over ten times slower than in fp32. Multiplying in fp32 and rounding gives what bf16 units give.
    """
    if not like.is_cpu or torch.is_autocast_enabled("cpu"):
        return nullcontext()
    if like.dtype == torch.bfloat16 and not _BF16_KERNELS:
        rounded = {each: partial(_through_fp32, each) for each in _OTHER_PRODUCTS}
        return _Replacing(rounded | {functional.linear: _rounded_product})
    applies = has_onednn(like) and like.dtype == torch.float32
    return _Replacing({functional.linear: _product}) if applies else nullcontext()


def in_fp32(head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """Run the head in fp32. In half precision the logits of two letters often tie exactly."""
    with torch.autocast(hidden.device.type, enabled=False), _Replacing({functional.linear: _widened_product}):
        return head(hidden).float()


def frozen_product(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T` in fp32, with no gradient."""
    if weight.dtype != torch.float32:
        return torch.cat([frozen_product(inputs, part) for _, part in _widened(weight)], dim=-1)
    if has_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return inputs @ weight.T


def _widened(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield a weight's rows in fp32, slice by slice. Each slice overwrites the last."""
    count = min(len(weight), max(1, _WIDENED_AT_A_TIME // weight.shape[1]))
    buffer = weight.new_empty(count, weight.shape[1], dtype=torch.float32)
    for start in range(0, len(weight), count):
        rows = slice(start, start + count)
        yield rows, buffer[: len(weight[rows])].copy_(weight[rows])


def _product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.dtype == weight.dtype == torch.float32 and _is_frozen(input, weight, bias):
        return _Frozen.apply(input, weight, bias)
    return functional.linear(input, weight, bias)


def _widened_product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _is_frozen(input, weight, bias):
        return _Frozen.apply(input.float(), weight, None if bias is None else bias.float())
    return functional.linear(input.float(), weight.float(), None if bias is None else bias.float())


def _rounded_product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.dtype == weight.dtype == torch.bfloat16:
        return _widened_product(input, weight, bias).bfloat16()
    return functional.linear(input, weight, bias)


def _through_fp32(function: Callable[..., Tensor], first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value

    result = function(*map(widened, (first, *args)), **{key: widened(each) for key, each in kwargs.items()})
    return first.copy_(result) if function is Tensor.addmm_ else result.to(first.dtype)


def _is_frozen(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Tell whether these are ordinary tensors, of which only the inputs can need a gradient."""
    plain = all(type(each) in (Tensor, nn.Parameter) and each.numel() for each in (inputs, weight))
    trained = weight.requires_grad or (bias is not None and bias.requires_grad)
    return plain and not (trained and torch.is_grad_enabled())


class _Frozen(torch.autograd.Function):
    """`frozen_product` with a gradient for its inputs. It keeps no widened weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        outputs = frozen_product(inputs, weight)
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        if ctx.weight.dtype == torch.float32:
            return frozen_product(gradients[0], ctx.weight.T), None, None
        parts = (frozen_product(gradients[0][..., rows], part.T) for rows, part in _widened(ctx.weight))
        return reduce(torch.add, parts), None, None


class _Replacing(TorchFunctionMode):
    """Replaces some of torch's functions. The modules themselves still run, with their hooks."""

    def __init__(self, replacements: Mapping[Any, Callable[..., Tensor]]) -> None:
        self.replacements = replacements

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return self.replacements.get(func, func)(*args, **(kwargs or {}))
