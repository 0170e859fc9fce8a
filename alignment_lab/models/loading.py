"""A model's small files first, and its weights only when something has to be computed."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils.logging import set_tqdm_hook

from alignment_lab.errors import LabError
from alignment_lab.hashing import digest, digest_files
from alignment_lab.models.architectures import context_window
from alignment_lab.models.files import explained, load_tokenizer, locate
from alignment_lab.recipe import ModelSettings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
WEIGHT_SUFFIXES = (".safetensors", ".bin")


class Model:
    """A causal language model on the hub or in a folder."""

    def __init__(self, settings: ModelSettings) -> None:
        self.name = settings.name
        self.device = _choose_device(settings.device)
        self.precision = (
            _choose_precision(self.device) if settings.precision == "auto" else settings.precision
        )
        self._source, self.commit = locate(self.name, settings.revision)
        self.config = self._load(AutoConfig)
        if self.config.is_encoder_decoder:
            raise LabError(f"{self.name} is an encoder-decoder model. Choose a causal language model.")
        self.tokenizer = load_tokenizer(self._source, self.commit)
        self.max_length = min(context_window(self.config), settings.max_length or context_window(self.config))

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the weights, their configuration or their precision."""
        if self.commit:
            return digest(self.commit, self.precision)
        folder = Path(self._source)
        files = [path for path in folder.iterdir() if path.suffix in WEIGHT_SUFFIXES]
        return digest(digest_files([*files, folder / "config.json"]), self.precision)

    @cached_property
    def network(self) -> PreTrainedModel:
        """The weights, loaded on first use and only once."""
        # Loading a repository of .bin files would otherwise ask the hub to convert it, in a public PR.
        with patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"), _transient_bars():
            network, report = self._load(
                AutoModelForCausalLM,
                dtype=DTYPES[self.precision],
                device_map="auto" if self.device == "split" else self.device,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise LabError(
                f"{self.name} lacks {len(missing)} of a causal language model's weights, such as "
                f"{missing[0]}, and they would be random. Use a complete checkpoint."
            )
        return network.eval().requires_grad_(False)

    def release(self) -> None:
        """Free the weights' memory for the next model."""
        vars(self).pop("network", None)
        gc.collect()
        torch.cuda.empty_cache()

    def _load(self, loader: Any, **options: Any) -> Any:
        with explained(self.name):
            return loader.from_pretrained(
                self._source, revision=self.commit, trust_remote_code=False, **options
            )


@contextmanager
def _transient_bars() -> Iterator[None]:
    """Show transformers' loading bar only on a terminal, and only while it runs."""
    quiet = {"leave": False, "disable": None}
    previous = set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | quiet))
    try:
        yield
    finally:
        set_tqdm_hook(previous)


def _choose_device(wanted: str) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted == "auto":
        return next(name for name, available in present.items() if available)
    if not present["cuda" if wanted == "split" else wanted]:
        raise LabError(f"The device '{wanted}' was asked for, but torch finds none. Use 'auto' or 'cpu'.")
    return wanted


def _choose_precision(device: str) -> str:
    """Whatever the checkpoint holds, a CPU gets fp32: most lack bf16 units and are many times slower."""
    if device not in ("cuda", "split"):
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
