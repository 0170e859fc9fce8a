"""Merging an adapter into a model's weights, and dividing all its logits by a temperature."""

from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from alignment_lab.errors import LabError
from alignment_lab.models.saved_adapters import SavedAdapter

_SOFT_CAPS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


@torch.no_grad()
def merge(model: PreTrainedModel, saved: SavedAdapter) -> None:
    """Add the adapter to the weights for good."""
    if saved.config.alora_invocation_tokens or saved.config.layer_replication:
        raise LabError(
            f"{saved.folder} acts on only a part of each prompt, or repeats layers that share their "
            "weights, so it cannot be merged. Use predict with the adapter."
        )
    with saved.attached(model) as adapted:
        _separate_adapted_head(adapted)
        try:
            adapted.merge_and_unload(safe_merge=True)
        except (ValueError, RuntimeError, NotImplementedError) as error:
            raise LabError(
                f"{saved.folder} cannot be merged: {error} Use predict with the adapter."
            ) from error
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if head.weight is not embeddings.weight:
        _untie(model)


@torch.no_grad()
def fold_temperature(model: PreTrainedModel, temperature: float) -> None:
    """Change the weights so that every logit is divided by `temperature`.

    A head that is tied to the embeddings cannot change, so the norm before it does. A constant logit scale
    needs nothing. A soft cap c is divided too: c tanh(z / c) / T = (c / T) tanh((z / T) / (c / T)).
    """
    head = model.get_output_embeddings()
    is_tied = head.weight is model.get_input_embeddings().weight
    if is_tied and (norm := _final_norm(model)) is not None:
        offset = _weight_offset(norm)
        norm.weight.copy_((offset + norm.weight.double()) / temperature - offset)
        _divide_bias(norm, temperature)
    else:
        if is_tied:
            _untie(model)
        head.weight.div_(temperature)
    _divide_bias(head, temperature)
    config = model.config.get_text_config()
    for name in _SOFT_CAPS:
        if cap := getattr(config, name, None):
            setattr(config, name, cap / temperature)


def _separate_adapted_head(adapted: PeftModel) -> None:
    """Give a tied head its own weights if the adapter changes it or the embeddings. Both would change."""
    layers = adapted.get_output_embeddings(), adapted.get_input_embeddings()
    if any(hasattr(layer, "base_layer") for layer in layers):
        head = getattr(layers[0], "base_layer", layers[0])
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)


def _untie(model: PreTrainedModel) -> None:
    head = model.get_output_embeddings()
    if head.weight.data_ptr() == model.get_input_embeddings().weight.data_ptr():
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _final_norm(model: PreTrainedModel) -> Any:
    """Return the norm whose output the head reads. None if it has no weights, or if there is none."""
    calls: list[tuple[nn.Module, torch.Tensor]] = []
    read: list[torch.Tensor] = []
    norms = [layer for layer in model.modules() if "Norm" in type(layer).__name__]
    hooks = [norm.register_forward_hook(lambda layer, _, out: calls.append((layer, out))) for norm in norms]
    hooks.append(model.get_output_embeddings().register_forward_pre_hook(lambda _, x: read.append(x[0])))
    try:
        model(input_ids=torch.tensor([[2]], device=model.device), use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    if not calls or not read:
        return None
    norm, output = calls[-1]
    is_used_once = sum(layer is norm for layer, _ in calls) == 1
    is_read = torch.equal(output.flatten(), read[0].flatten())
    return norm if is_used_once and is_read and getattr(norm, "weight", None) is not None else None


def _weight_offset(norm: Any) -> float:
    """Return 1 for a norm that multiplies by 1 + w, as Gemma's does, and 0 for one that multiplies by w."""
    zeros = {name: torch.zeros_like(weight) for name, weight in norm.named_parameters()}
    ramp = torch.arange(norm.weight.numel()).to(norm.weight)[None, None]
    return float(torch.func.functional_call(norm, zeros, ramp).any())


def _divide_bias(layer: Any, temperature: float) -> None:
    if getattr(layer, "bias", None) is not None:
        layer.bias.div_(temperature)
