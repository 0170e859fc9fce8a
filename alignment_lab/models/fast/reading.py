"""Loading a checkpoint without holding it in memory twice."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from transformers import PreTrainedConfig


def tensor_by_tensor(
    config: PreTrainedConfig, device: str, dtype: torch.dtype
) -> AbstractContextManager[object]:
    """Make transformers read each tensor by itself, if it is going to convert them on the CPU.

    By default it maps whole files, and all their pages stay in memory until the last tensor is converted.
    """

    def unmapped(*args: Any, **options: Any) -> Any:
        return safe_open(*args, **options | {"backend": "pread"})

    converts = device == "cpu" and config.dtype != dtype
    return patch("transformers.modeling_utils.safe_open", unmapped) if converts else nullcontext()
