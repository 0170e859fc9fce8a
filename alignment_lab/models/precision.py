"""Choosing a device and a precision, and the loading options that follow from them."""

import logging
import sys
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from alignment_lab.errors import LabError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_QUANTIZED_BYTES = {"int8": 1.0, "nf4": 0.516}  # NF4 with its twice-quantised scales: 4.127 bits


@dataclass(frozen=True)
class Precision:
    compute: str
    quantization: str | None = None

    @classmethod
    def choose(cls, wanted: str, device: str) -> "Precision":
        if wanted in _DTYPES:
            return cls(wanted)
        return cls(_native(device), None if wanted == "auto" else wanted)

    @property
    def name(self) -> str:
        """As a user asks for it."""
        return self.quantization or self.compute

    def __str__(self) -> str:
        return f"{self.quantization}-{self.compute}" if self.quantization else self.compute

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.compute]

    @property
    def linear_bytes(self) -> float:
        """Of one weight in a linear layer other than the head."""
        return _QUANTIZED_BYTES[self.quantization] if self.quantization else self.dtype.itemsize

    def loading_options(self) -> dict[str, Any]:
        if self.quantization is None:
            return {"dtype": self.dtype}
        nf4 = {
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": self.dtype,
        }
        options = {"load_in_4bit": True, **nf4} if self.quantization == "nf4" else {"load_in_8bit": True}
        return {"dtype": self.dtype, "quantization_config": BitsAndBytesConfig(**options)}


def choose_device(wanted: str) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted == "auto":
        return next(name for name, available in present.items() if available)
    if not present["cuda" if wanted == "split" else wanted]:
        raise LabError(f"The device '{wanted}' was asked for, but torch finds none. Use 'auto' or 'cpu'.")
    return wanted


def device_map(device: str) -> str | dict[str, Any]:
    """`cuda` is this process's own GPU, and `split` spreads the layers over all that are visible."""
    if device == "split":
        return "auto"
    return {"": torch.cuda.current_device() if device == "cuda" else device}


def import_bitsandbytes_offline() -> None:
    """On CPUs with AVX512-BF16 its import asks the hub for a compiled kernel, which we would not use."""
    kernels, logger = sys.modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
        logger.disabled = False


def keep_4bit_trainable(network: torch.nn.Module) -> None:
    """On CPUs with AVX512-BF16, scoring makes bitsandbytes repack its weights, and later gradients wrong."""
    for module in network.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            vars(module)["support_avx512bf16_for_cpu"] = False


def _native(device: str) -> str:
    """Whatever the checkpoint holds, a CPU gets fp32: most lack bf16 units and are many times slower."""
    if device == "cpu":
        return "fp32"
    if device == "mps":
        return "bf16" if torch.backends.mps.is_macos_or_newer(14, 0) else "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
