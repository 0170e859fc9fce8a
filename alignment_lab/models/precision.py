"""Choosing a precision, and the loading options that follow from it."""

import logging
import sys
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from alignment_lab.errors import LabError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FOUR_BIT_BYTES = 0.516  # NF4 with its twice-quantised scales takes 4.127 bits a weight


@dataclass(frozen=True)
class Precision:
    compute: str
    quantization: str | None = None
    prequantized: bool = False
    """Whether the checkpoint is stored quantised, so that loading it quantises nothing."""

    @classmethod
    def choose(cls, wanted: str, device: str, stored: str | None = None) -> "Precision":
        """Resolve the option `wanted`, for a checkpoint that is stored in the quantisation `stored`."""
        compute = wanted if wanted in _DTYPES else _native(device)
        asked = None if wanted in (*_DTYPES, "auto") else wanted
        if stored and asked not in (None, stored):
            raise LabError(
                f"The precision {wanted} was asked for, but the checkpoint is already quantised as {stored}. "
                "Use the precision 'auto', or a checkpoint that is not quantised."
            )
        return cls(compute, stored or asked, prequantized=stored is not None)

    @classmethod
    def of(cls, module: Any) -> "Precision":
        """Read the precision of a model that is already loaded."""
        names = {dtype: name for name, dtype in _DTYPES.items()}
        if module.dtype not in names:
            raise LabError(f"The model's weights are in {module.dtype}. Load it in fp32, bf16 or fp16.")
        stored = stored_quantization(module.config)
        return cls(names[module.dtype], stored, prequantized=stored is not None)

    @property
    def name(self) -> str:
        """The value of the `precision` option that loads the same checkpoint in this way."""
        return self.compute if self.prequantized else self.quantization or self.compute

    def __str__(self) -> str:
        return f"{self.quantization}-{self.compute}" if self.quantization else self.compute

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.compute]

    @property
    def linear_bytes(self) -> float:
        """The size of one weight in a linear layer other than the head."""
        if self.quantization is None:
            return self.dtype.itemsize
        return _FOUR_BIT_BYTES if self.quantization.endswith("4") else 1.0

    def loading_options(self) -> dict[str, Any]:
        if self.quantization is None or self.prequantized:
            return {"dtype": self.dtype}
        nf4 = {
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": self.dtype,
        }
        options = {"load_in_4bit": True, **nf4} if self.quantization == "nf4" else {"load_in_8bit": True}
        return {"dtype": self.dtype, "quantization_config": BitsAndBytesConfig(**options)}


def declared_quantization(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the `quantization_config` of a model's configuration, which is empty if it has none."""
    declared = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    return declared.to_dict() if isinstance(declared, QuantizationConfigMixin) else declared or {}


def stored_quantization(config: PreTrainedConfig) -> str | None:
    """Name the quantisation that a model's configuration declares, such as nf4, int8, gptq4 or fp8."""
    if not (options := declared_quantization(config)):
        return None
    if options.get("load_in_4bit"):
        return options.get("bnb_4bit_quant_type", "fp4")
    if options.get("load_in_8bit"):
        return "int8"
    method = options.get("quant_method", "quantised")
    return f"{getattr(method, 'value', method)}{options.get('bits') or ''}"


def import_bitsandbytes_offline() -> None:
    """Import bitsandbytes without letting it ask the hub for a kernel, as it does on AVX512-BF16 CPUs."""
    kernels, logger = sys.modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
        logger.disabled = False


def keep_4bit_trainable(model: torch.nn.Module) -> None:
    """Stop bitsandbytes from repacking weights on AVX512-BF16 CPUs, which makes later gradients wrong."""
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            vars(module)["support_avx512bf16_for_cpu"] = False


def set_4bit_compute_dtype(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Make 4-bit layers compute in the recorded precision, whichever one the checkpoint was saved with."""
    for module in model.modules():
        if "compute_type_is_set" in vars(module):
            vars(module).update(compute_dtype=dtype, compute_type_is_set=True)


def _native(device: str) -> str:
    """Choose a device's own precision. A CPU gets fp32: most lack bf16 units, so bf16 would be no faster."""
    if device == "cpu":
        return "fp32"
    if device == "mps":
        return (
            "bf16"
            if torch.backends.mps.is_available() and torch.backends.mps.is_macos_or_newer(14, 0)
            else "fp32"
        )
    if not torch.cuda.is_available():  # a dry run plans for a recent card
        return "bf16"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
