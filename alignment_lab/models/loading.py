"""A model's small files first, and its weights only when something has to be computed."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import extract_model_from_parallel
from peft import PeftModel
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers import AutoHfQuantizer
from transformers.utils.logging import set_tqdm_hook

from alignment_lab import distributed
from alignment_lab.config.recipe import ModelConfig
from alignment_lab.errors import LabError
from alignment_lab.hashing import digest_files
from alignment_lab.models import devices, digests
from alignment_lab.models.budget import TokenBudget, is_out_of_memory
from alignment_lab.models.fast.architectures import context_window
from alignment_lab.models.fast.check import check_fast_path, check_once
from alignment_lab.models.fast.forward import ForwardPath, use_path
from alignment_lab.models.fast.int8 import use_weight_only_int8
from alignment_lab.models.fast.reading import tensor_by_tensor
from alignment_lab.models.files import checkpoint_files, explained, locate
from alignment_lab.models.precision import (
    Precision,
    declared_quantization,
    import_bitsandbytes_offline,
    keep_4bit_trainable,
    set_4bit_compute_dtype,
    stored_quantization,
)
from alignment_lab.models.saved_adapters import SavedAdapter, require_lora
from alignment_lab.models.tokenizers import load_tokenizer
from alignment_lab.progress import say

_DEFINING_SUFFIXES = (".safetensors", ".bin", ".py")

import_bitsandbytes_offline()  # before PEFT, TRL or transformers imports it


class Model:
    """A causal language model on the hub or in a folder.

    `adapter` is not attached here. It supplies the tokenizer and chat template that were saved with it, and
    decides whether a multimodal model loads whole or as its text model alone. `tokenizer` is for a
    checkpoint that may have been saved without one.
    """

    def __init__(self, config: ModelConfig, adapter: Path | None = None, tokenizer: Any = None) -> None:
        self.settings, self.name, self._adapter = config, config.name, adapter
        self.device = devices.choose_device(config.device)
        self.budget = TokenBudget(config.token_budget)
        self._trusted = config.trust_remote_code
        self._source, self.commit = locate(self.name, config.revision)
        self.config = self._load(AutoConfig)
        self._require_decoder()
        self.precision = Precision.choose(config.precision, self.device, stored_quantization(self.config))
        self.tokenizer = tokenizer or load_tokenizer(self._source, self.commit, self._trusted, adapter)
        embedded = getattr(self.config.get_text_config(), "vocab_size", self.tokenizer.vocab_size)
        if self.tokenizer.vocab_size > embedded and not adapter:  # an adapter may bring larger embeddings
            raise LabError(
                f"{self.name} has {self.tokenizer.vocab_size:,} tokens and embeds {embedded:,}. "
                "Save the model's own tokenizer beside it."
            )

    @classmethod
    def in_memory(cls, module: Any, tokenizer: Any, config: ModelConfig | None = None) -> "Model":
        """Wrap a transformers model or a PeftModel. It is never moved, cast or left changed."""
        return _ModelInMemory(module, tokenizer, config or ModelConfig())

    @property
    def max_length(self) -> int:
        window = context_window(self.config)
        return min(window, self.settings.max_length or window)

    @property
    def weights(self) -> str:
        """The hub's commit, or a digest of the folder's weights and configuration."""
        return self.commit or self._folder_digest

    @property
    def tensors(self) -> str:
        """A digest of the weights' values, which is the same for every copy of them."""
        return self._checkpoint_digest

    @cached_property
    def tokenizer_digest(self) -> str:
        return digests.tokenizer_digest(self.tokenizer)

    @property
    def template_digest(self) -> str | None:
        return digests.template_digest(self.tokenizer)

    @cached_property
    def module(self) -> PreTrainedModel:
        """The torch model, frozen and in eval mode. It is loaded on first use."""
        self.require_device()
        if self.settings.device == "auto" and self.device == "cpu":
            devices.warn_of_unusable_gpu()
        say(f"Loading {self.name} on {self.device} in {self.precision}.")
        module = self._load_weights().eval().requires_grad_(False)
        devices.refuse_offloading(module, self.name, self.device)
        keep_4bit_trainable(module)
        set_4bit_compute_dtype(module, self.precision.dtype)
        use_weight_only_int8(module)
        self.budget.fit(lambda: check_once(module))
        return module

    def require_device(self) -> None:
        """Raise a LabError unless the device can be used. Loading the weights does this too."""
        devices.require_device(self.device)

    @contextmanager
    def for_scoring(self, adapter: Path | None = None, scale: float = 1.0) -> Iterator[PreTrainedModel]:
        """Yield the module to score, with `adapter` attached. Afterwards `module` is the base again."""
        if adapter is None:
            yield self.module
            return
        saved = SavedAdapter(adapter, scale)
        try:
            yield from self._with_adapter(saved)
        finally:
            if saved.changes_base:
                self.release()

    def skeleton(self) -> PreTrainedModel:
        """Build the model's shapes, with no weights behind them."""
        with explained(self.name), torch.device("meta"):
            return self.auto_class().from_config(self.config, trust_remote_code=self._trusted)

    def release(self) -> None:
        """Free the weights' memory. They are loaded again if they are needed."""
        if vars(self).pop("module", None) is not None:
            gc.collect()
            torch.cuda.empty_cache()

    @cached_property
    def _folder_digest(self) -> str:
        folder = Path(self._source)
        files = [path for path in folder.iterdir() if path.suffix in _DEFINING_SUFFIXES]
        return digest_files([*files, folder / "config.json"])

    @cached_property
    def _checkpoint_digest(self) -> str:
        with explained(self.name):
            return digests.sample_digest(digests.tensors_in(checkpoint_files(self._source, self.commit)))

    def _with_adapter(self, saved: SavedAdapter) -> Iterator[PreTrainedModel]:
        """Yield the adapted module. This frame's references to it end before `release` collects garbage."""
        with saved.attached(self.module) as adapted:
            module = _scored_part(adapted)
            self.budget.fit(lambda: check_once(module))
            yield module

    def _require_decoder(self) -> None:
        if self.config.is_encoder_decoder:
            raise LabError(f"{self.name} is an encoder-decoder model. Choose a causal language model.")

    def auto_class(self) -> Any:
        """Choose the multimodal class where there is no other, or where the adapter was trained on it."""
        kind, own_code = type(self.config), getattr(self.config, "auto_map", {})
        if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or (
            self._trusted and "AutoModelForCausalLM" in own_code
        ):
            return AutoModelForCausalLM
        whole = kind not in MODEL_FOR_CAUSAL_LM_MAPPING or (
            self._adapter and SavedAdapter(self._adapter).trained_on_wrapper
        )
        return AutoModelForImageTextToText if whole else AutoModelForCausalLM

    def _load_weights(self) -> PreTrainedModel:
        """Load strictly: transformers only warns of weights that it makes up or leaves out."""
        declared = declared_quantization(self.config)
        if declared and not AutoHfQuantizer.supports_quant_method(declared):
            raise LabError(
                f"{self.name} is quantised as {self.precision.quantization}, which transformers cannot read. "
                "Use a checkpoint that is not quantised."
            )
        options = {"device_map": devices.device_map(self.device), **self.precision.loading_options()}
        reading = tensor_by_tensor(self.config, self.device, self.precision.dtype)
        # Loading a repository of .bin files would otherwise ask the hub to convert it, in a public PR.
        with patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"), transient_bars(), reading:
            try:
                module, report = self._load(
                    self.auto_class(), output_loading_info=True, ignore_mismatched_sizes=True, **options
                )
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise LabError(f"{self.name} cannot be loaded in {self.precision}: {error}") from error
                raise LabError(
                    f"{self.name} does not fit on the device in {self.precision}. Free it, or use the "
                    "precision nf4 or int8, or the device 'split' to spread the model over several GPUs."
                ) from error
        if missing := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
            raise LabError(
                f"{self.name} lacks {len(missing)} of the weights that its config.json calls for, such as "
                f"{missing[0]}, and they would be random. Use a complete checkpoint."
            )
        if unused := sorted(
            key for key in report["unexpected_keys"] if not digests.SPARE_TENSORS.search(key)
        ):
            raise LabError(
                f"{self.name} holds {len(unused)} weights that {type(module).__name__} would not use, such "
                f"as {unused[0]}, so it would not be scored as it was trained. Check that config.json "
                "belongs to these weights. A model that comes with its own code needs trust_remote_code."
            )
        return module

    def _load(self, loader: Any, **options: Any) -> Any:
        with explained(self.name):
            return loader.from_pretrained(
                self._source, revision=self.commit, trust_remote_code=self._trusted, **options
            )


class _ModelInMemory(Model):
    """A model that belongs to the caller, who may be in the middle of training it."""

    def __init__(self, module: Any, tokenizer: Any, config: ModelConfig) -> None:
        module = extract_model_from_parallel(module, keep_torch_compile=False)
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a multimodal processor holds one
        if not isinstance(module, PreTrainedModel | PeftModel) or module.get_output_embeddings() is None:
            raise LabError(
                f"The model is a {type(module).__name__}. Give a causal language model from transformers, "
                "with its head, or a PeftModel of one."
            )
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise LabError("A model in memory needs its tokenizer. Give the one from AutoTokenizer.")
        if isinstance(module, PeftModel):
            require_lora(module.active_peft_config, "The model's adapter")
        self.module, self.config, self.commit = module, module.config, None
        self.settings, self.name = config, config.name or module.name_or_path or type(module).__name__
        self._require_decoder()
        devices.refuse_offloading(module, self.name, module.device.type)
        self.tokenizer = deepcopy(tokenizer)  # encoding resets a tokenizer's padding and truncation
        self.device, self.precision = module.device.type, Precision.of(module)
        self.budget = TokenBudget(config.token_budget)
        self._require_no_conversion()

    @property
    def weights(self) -> str:
        """A digest of all the values, adapters included. It is computed each time, as training goes on."""
        return digests.module_digest(self.module)

    @property
    def tensors(self) -> str:
        """The base's digest as a checkpoint of it would have it, where for example experts are not fused."""
        base = self.module.get_base_model() if isinstance(self.module, PeftModel) else self.module
        tensors = {name.replace(".base_layer", ""): tensor for name, tensor in base.state_dict().items()}
        return digests.sample_digest(revert_weight_conversion(base, tensors).items())

    @contextmanager
    def for_scoring(self, adapter: Path | None = None, scale: float = 1.0) -> Iterator[PreTrainedModel]:
        saved = SavedAdapter(adapter, scale) if adapter else None
        if saved and hasattr(self.module, "peft_config"):
            raise LabError(
                f"{self.name} already has an adapter. Give its base with {adapter}, or no adapter."
            )
        module = deepcopy(self.module) if saved and saved.changes_base else self.module
        with _left_as_found(module), ExitStack() as stack:
            keep_4bit_trainable(module)
            stack.callback(use_weight_only_int8(module))
            scored = _scored_part(stack.enter_context(saved.attached(module)) if saved else module.eval())
            self.budget.fit(lambda: check_fast_path(scored))  # each time, as a new adapter has no effect yet
            yield scored

    def skeleton(self) -> PreTrainedModel:
        return self.module

    def release(self) -> None:
        """Do nothing, since the caller owns the weights."""

    def _require_no_conversion(self) -> None:
        asked = self.settings
        conflicts = {
            "device": asked.device not in ("auto", self.device),
            "precision": asked.precision not in ("auto", self.precision.compute, self.precision.quantization),
            "revision": asked.revision is not None,
        }
        for option in (option for option, conflicting in conflicts.items() if conflicting):
            raise LabError(
                f"{option}={getattr(asked, option)} does not apply to a model in memory, which is scored as "
                f"it is: on {self.device} in {self.precision}. Leave the option out."
            )


def _scored_part(module: Any) -> PreTrainedModel:
    """Return the transformers model inside a PeftModel, whose layers hold the adapter."""
    if not isinstance(module, PeftModel):
        return module
    if module.active_peft_config.alora_invocation_tokens:
        # Activated LoRA acts from a place in each prompt, which only PeftModel's own forward pass finds.
        use_path(module, ForwardPath.SINGLE)
        return module
    return module.get_base_model()


@contextmanager
def _left_as_found(module: Any) -> Iterator[None]:
    """Restore the train and eval modes, which weights are trainable, and torch's random state."""
    modes = {layer: layer.training for layer in module.modules()}
    trainable = {weight: weight.requires_grad for weight in module.parameters()}
    accelerators = {weight.device for weight in trainable if not weight.is_cpu}
    try:
        with torch.random.fork_rng(accelerators, device_type=module.device.type if accelerators else "cuda"):
            yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode
        for weight, requires_grad in trainable.items():
            weight.requires_grad_(requires_grad)


@contextmanager
def transient_bars() -> Iterator[None]:
    """Show transformers' loading bar only on a terminal, and only while it runs."""
    quiet = {"leave": False, "disable": None if distributed.is_main() else True}
    previous = set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | quiet))
    try:
        yield
    finally:
        set_tqdm_hook(previous)
