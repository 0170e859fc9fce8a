"""Comparing the fast path with the model's own forward pass, and giving it up where they differ.

The fast path relies on the internals of torch, transformers and PEFT, which vary with version and device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from alignment_lab.errors import LabError
from alignment_lab.models.budget import is_out_of_memory
from alignment_lab.models.fast.architectures import continuing_length, sharing_length, sliding_window
from alignment_lab.models.fast.forward import ForwardPath, all_logits, path_of, use_path
from alignment_lab.progress import say

# Two sequences with a shared prefix. Under a tree mask they take two rows, which exercises the mask, the
# positions and the cache. A hybrid computes the prefix, and then one padded batch from copies of its cache.
_SEQUENCES = (np.array([41, 77, 58, 93, 36, 64, 85, 49]), np.array([41, 77, 58, 70, 99, 52]))
_ROW_TOKENS = 10
_WINDOW = 4
_POSITIONS_READ = 2
# The largest error allowed, as a share of the logits' standard deviation.
_FP32_TOLERANCE, _ROUNDED_TOLERANCE = 0.002, 0.15

_checked: WeakKeyDictionary[nn.Module, set[frozenset[type]]] = WeakKeyDictionary()


def check_once(model: PreTrainedModel) -> None:
    """Check the fast path, unless this model was checked with the same kinds of layer and adapter."""
    kinds = {type(module) for module in model.modules()}
    variants = {
        type(each) for module in model.modules() for each in vars(module).get("lora_variant", {}).values()
    }
    if (layout := frozenset(kinds | variants)) not in _checked.setdefault(model, set()):
        check_fast_path(model)
        _checked[model].add(layout)


@torch.no_grad()
def check_fast_path(model: PreTrainedModel) -> None:
    """Compare with a plain forward pass on a short input. On a mismatch or an error, say so and slow down.

    The slower path then holds for this model for good, in training too. The model must be in eval mode.
    """
    if path_of(model) is not ForwardPath.SINGLE:
        with _short_window(model):
            _compare(model)


@contextmanager
def _short_window(model: PreTrainedModel) -> Iterator[None]:
    """Shorten a sliding window for the model's own masks and for ours, so that a short input outruns it."""
    config, window = model.config.get_text_config(), sharing_length(model) and sliding_window(model.config)
    if not window:
        yield
        return
    config.sliding_window = min(window, _WINDOW)
    try:
        yield
    finally:
        config.sliding_window = window


def _compare(model: PreTrainedModel) -> None:
    vocabulary = model.config.get_text_config().vocab_size
    sequences = [sequence % vocabulary for sequence in _SEQUENCES]
    expected = _plain_logits(model, sequences)
    if not expected.isfinite().all():  # scoring and training report this themselves
        return
    contexts = [each[: len(each) - back] for each in sequences for back in reversed(range(_POSITIONS_READ))]
    fault = _fault(model, contexts, expected, _ROW_TOKENS)
    if not fault and continuing_length(model):
        with torch.enable_grad():  # a hybrid trains on another path than it scores on
            fault = _fault(model, contexts, expected, sum(map(len, contexts)))
    if not fault:
        return
    use_path(model, ForwardPath.BATCHED)
    if _fault(model, contexts, expected, sum(map(len, contexts))):
        use_path(model, ForwardPath.SINGLE)
    say(
        f"The fast path {fault} for {model.name_or_path or 'this model'}. "
        "Going on with the plain forward pass, which is slower."
    )


def _plain_logits(model: PreTrainedModel, sequences: list[np.ndarray]) -> Tensor:
    try:
        inputs = [torch.as_tensor(sequence[None], device=model.device) for sequence in sequences]
        outputs = [model(input_ids=each, use_cache=False).logits[0, -_POSITIONS_READ:] for each in inputs]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise LabError(
            f"The forward pass of {model.name_or_path or 'the model'} fails on plain text: {error!r}. "
            "Check that it is a causal language model, and that it runs on this device in this precision."
        ) from error
    return torch.cat(outputs).float()


def _fault(model: PreTrainedModel, contexts: list[np.ndarray], expected: Tensor, budget: int) -> str | None:
    """Describe how the model's present path fails, or return None if it gives the expected logits."""
    try:
        difference = all_logits(model, contexts, budget).to(expected.device) - expected
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"fails with {error!r}"
    errors = difference.square().mean(dim=-1).sqrt()
    if (errors <= _tolerance(model) * expected.std(dim=-1) + 1e-6).all():
        return None
    return f"differs from a plain forward pass by {difference.abs().max().item():.2g} in a logit"


def _tolerance(model: PreTrainedModel) -> float:
    rounded = (
        any(weight.dtype != torch.float32 for weight in model.parameters())
        or hasattr(model, "_original_forward")  # accelerate has wrapped `forward` in autocast
        or torch.is_autocast_enabled(model.device.type)
        or (model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32")
    )
    return _ROUNDED_TOLERANCE if rounded else _FP32_TOLERANCE
