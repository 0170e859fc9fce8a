"""Attention masks that let each token see only its ancestors in a prefix tree."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from alignment_lab.models.fast.architectures import masks_by_layer_type, sliding_window
from alignment_lab.models.fast.prefix_tree import Ints


@dataclass(frozen=True)
class Ancestry:
    """How T new tokens descend from P cached tokens and from each other."""

    positions: Ints
    """(P + T): the position of each token in its own context."""
    visible: NDArray[np.bool_]
    """(T, P + T): whether each token is the new token itself or one of its ancestors."""

    @property
    def new_positions(self) -> Ints:
        return self.positions[-len(self.visible) :]


def tree_mask(model: PreTrainedModel, ancestry: Ancestry) -> Tensor | dict[str, Tensor]:
    """Return the model's `attention_mask`: one mask, or one for each type of layer."""
    window = sliding_window(model.config)
    if window is None:
        return _additive(ancestry.visible, model)
    is_near = ancestry.positions > ancestry.new_positions[:, None] - window
    sliding = _additive(ancestry.visible & is_near, model)
    if masks_by_layer_type(model.config):
        return {"full_attention": _additive(ancestry.visible, model), "sliding_attention": sliding}
    return sliding


def _additive(visible: NDArray[np.bool_], model: PreTrainedModel) -> Tensor:
    """Make a mask to add to the scores. Eager attention would add a boolean one too, and hide nothing."""
    mask = torch.zeros(visible.shape, dtype=model.dtype, device=model.device)
    mask.masked_fill_(torch.as_tensor(~visible, device=model.device), torch.finfo(model.dtype).min)
    return mask[None, None]
