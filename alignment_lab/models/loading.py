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

from alignment_lab import distributed
from alignment_lab.config.recipe import ModelConfig
from alignment_lab.errors import LabError
from alignment_lab.hashing import digest_files
from alignment_lab.models.budget import TokenBudget
from alignment_lab.models.fast.architectures import context_window
from alignment_lab.models.files import explained, load_tokenizer, locate
from alignment_lab.models.precision import (
    Precision,
    choose_device,
    device_map,
    import_bitsandbytes_offline,
    keep_4bit_trainable,
)

_DEFINING_SUFFIXES = (".safetensors", ".bin", ".py")

import_bitsandbytes_offline()  # before PEFT, TRL or transformers imports it


class Model:
    """A causal language model on the hub or in a folder."""

    def __init__(self, settings: ModelConfig) -> None:
        self.settings, self.name = settings, settings.name
        self.device = choose_device(settings.device)
        self.precision = Precision.choose(settings.precision, self.device)
        self.budget = TokenBudget(settings.token_budget)
        self._trusted = settings.trust_remote_code
        self._source, self.commit = locate(self.name, settings.revision)
        self.config = self._load(AutoConfig)
        if self.config.is_encoder_decoder:
            raise LabError(f"{self.name} is an encoder-decoder model. Choose a causal language model.")
        self.tokenizer = load_tokenizer(self._source, self.commit, self._trusted)
        embedded = getattr(self.config.get_text_config(), "vocab_size", self.tokenizer.vocab_size)
        if self.tokenizer.vocab_size > embedded:
            raise LabError(
                f"{self.name} has {self.tokenizer.vocab_size:,} tokens and embeds {embedded:,}. "
                "Save the model's own tokenizer beside it."
            )
        self.max_length = min(context_window(self.config), settings.max_length or context_window(self.config))

    @cached_property
    def weights(self) -> str:
        """The hub's commit, or a digest of the folder's weights and configuration."""
        if self.commit:
            return self.commit
        folder = Path(self._source)
        files = [path for path in folder.iterdir() if path.suffix in _DEFINING_SUFFIXES]
        return digest_files([*files, folder / "config.json"])

    @cached_property
    def network(self) -> PreTrainedModel:
        """The weights, loaded on first use and only once."""
        options = {"device_map": device_map(self.device), **self.precision.loading_options()}
        # Loading a repository of .bin files would otherwise ask the hub to convert it, in a public PR.
        with patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"), _transient_bars():
            try:
                network, report = self._load(
                    AutoModelForCausalLM, output_loading_info=True, ignore_mismatched_sizes=True, **options
                )
            except torch.OutOfMemoryError as error:
                raise LabError(
                    f"{self.name} does not fit on the device in {self.precision}. Free it, or use the "
                    "precision nf4 or int8, or the device 'split' to spread the model over several GPUs."
                ) from error
        if missing := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
            raise LabError(
                f"{self.name} lacks {len(missing)} of the weights that its config.json calls for, such as "
                f"{missing[0]}, and they would be random. Use a complete checkpoint."
            )
        keep_4bit_trainable(network)
        return network.eval().requires_grad_(False)

    def skeleton(self) -> PreTrainedModel:
        """The network's shapes, with no weights behind them."""
        with explained(self.name), torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.config, trust_remote_code=self._trusted)

    def release(self) -> None:
        """Free the weights' memory for the next model."""
        if vars(self).pop("network", None) is not None:
            gc.collect()
            torch.cuda.empty_cache()

    def _load(self, loader: Any, **options: Any) -> Any:
        with explained(self.name):
            return loader.from_pretrained(
                self._source, revision=self.commit, trust_remote_code=self._trusted, **options
            )


@contextmanager
def _transient_bars() -> Iterator[None]:
    """Show transformers' loading bar only on a terminal, and only while it runs."""
    quiet = {"leave": False, "disable": None if distributed.is_main() else True}
    previous = set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | quiet))
    try:
        yield
    finally:
        set_tqdm_hook(previous)
