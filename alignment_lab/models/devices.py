"""Choosing a device, and saying why one cannot be used."""

from typing import Any

import torch

from alignment_lab.errors import LabError
from alignment_lab.models.budget import is_out_of_memory
from alignment_lab.progress import say

_CUDA_REMEDY = (
    "PyPI's torch is built for CUDA 13, which needs driver 580 or later and has no kernels for V100 or "
    "Pascal cards. For an older driver or card, install the CUDA 12.6 build:\n"
    "    pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
)
# What torch says on a machine that simply has no GPU, or where all of them are hidden on purpose.
_NO_GPU = ("not compiled with CUDA", "no NVIDIA driver", "No CUDA GPUs")


def choose_device(wanted: str) -> str:
    """Resolve `auto`. Any other device is returned unchecked, so that a dry run can plan for it."""
    if wanted != "auto":
        return wanted
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def require_device(device: str) -> None:
    """Raise a LabError, with torch's reason, unless torch can compute on `device`."""
    if device == "mps" and not torch.backends.mps.is_available():
        raise LabError("The device 'mps' was asked for, but torch finds none. Use 'auto' or 'cpu'.")
    if device in ("cuda", "split") and (reason := _cuda_fault()):
        raise LabError(
            f"The device '{device}' needs a GPU, but torch finds none that it can use: {reason}\n"
            f"{_CUDA_REMEDY}\nTo run without a GPU, use the device 'cpu'."
        )


def warn_of_unusable_gpu() -> None:
    """Say so if the machine has a GPU that torch cannot use, since `auto` then means the CPU."""
    reason = _cuda_fault()
    if reason and not any(phrase in reason for phrase in _NO_GPU):
        say(f"torch cannot use this machine's GPU: {reason}\n{_CUDA_REMEDY}")


def device_map(device: str) -> str | dict[str, Any]:
    """Place the layers: `cuda` is this process's own GPU, and `split` is all the visible ones."""
    if device == "split":
        return "auto"
    return {"": torch.cuda.current_device() if device == "cuda" else device}


def refuse_offloading(module: torch.nn.Module, name: str, device: str) -> None:
    """Refuse layers that were spilled to the CPU or the disk. LoRA weights on them would never load."""
    elsewhere = ("meta", "cpu") if device == "split" else ("meta",)  # accelerate leaves a stub on "meta"
    if spilled := [key for key, weight in module.named_parameters() if weight.device.type in elsewhere]:
        raise LabError(
            f"{name} has {len(spilled)} weights offloaded to the CPU or the disk, such as {spilled[0]}, "
            "which can make its scores wrong. Make it fit: use more GPUs, or the precision int8 or nf4."
        )


def _cuda_fault() -> str | None:
    """Run a kernel, and return torch's complaint. `is_available` is true even for an unsupported card."""
    try:
        torch.ones(1, device="cuda").item()
    except (AssertionError, RuntimeError) as error:
        return None if is_out_of_memory(error) else str(error).strip().partition("\n")[0]
    return None
