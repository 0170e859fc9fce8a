"""New LoRA adapters for training, and the digest of a saved one."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from alignment_lab.config.recipe import AdapterConfig
from alignment_lab.errors import LabError, suggestion
from alignment_lab.hashing import digest, digest_files
from alignment_lab.models.fast.check import check_once
from alignment_lab.models.files import adapter_weight_files
from alignment_lab.models.saved_adapters import SavedAdapter
from alignment_lab.storage import read_json


def adapter_digest(folder: Path) -> str:
    """Digest an adapter's weights and configuration."""
    weights = adapter_weight_files(folder)
    # The base's path changes no score, and users correct that line after moving a run.
    config = read_json(folder / "adapter_config.json") | {"base_model_name_or_path": None}
    return digest(config, digest_files(weights))


@contextmanager
def new_adapter(model: PreTrainedModel, lora: AdapterConfig) -> Iterator[PeftModel]:
    """Attach a trainable adapter, drawn from torch's global seed, that starts by changing nothing."""
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=lora.lora_alpha,
        target_modules=_target_modules(model, lora),
        layers_to_transform=lora.layers_to_transform,
        **lora.options.given(),
    )
    try:
        with warnings.catch_warnings():  # about names that match nothing, which are refused below
            warnings.filterwarnings("ignore", "You have passed exclude_modules|The following .*_pattern keys")
            adapted = get_peft_model(model, config)
    except ValueError as error:
        raise LabError(f"The recipe's lora block does not fit {model.name_or_path}: {error}") from error
    try:
        _check_options_have_an_effect(model, lora)
        if model.device.type != "meta":
            _check_new_adapter(model)
        yield adapted
    finally:
        adapted.unload()
        model.eval()


def start_from(adapted: PeftModel, folder: Path) -> Callable[[], AbstractContextManager[None]]:
    """Load the weights in `folder` into the adapter. Inside the returned context it has them again."""
    SavedAdapter(folder).load_into(adapted)
    started = {weight: weight.detach().clone() for weight in adapted.parameters() if weight.requires_grad}
    return lambda: _with_values(started)


def save_adapter(adapted: PeftModel, folder: Path) -> None:
    # Left on "auto", PEFT asks the hub whether the vocabulary was resized.
    try:
        adapted.save_pretrained(str(folder), save_embedding_layers=False)
    except SafetensorError as error:  # this is how safetensors reports a full disk
        raise OSError(str(error)) from error


def linear_layers(model: PreTrainedModel) -> dict[str, torch.nn.Module]:
    """Return every linear layer but the head, by name."""
    modules, head = model.named_modules(), model.get_output_embeddings()
    return {
        name: each
        for name, each in modules
        if isinstance(each, torch.nn.Linear | Conv1D) and each is not head
    }


def _target_modules(model: PreTrainedModel, lora: AdapterConfig) -> str | list[str]:
    if lora.target_modules == ["all-linear"] and not lora.layers_to_transform:
        return "all-linear"
    if lora.target_modules == ["all-linear"]:  # PEFT chooses layers only among modules that are named
        return sorted({name.rpartition(".")[2] for name in linear_layers(model)})
    names = [name for name, _ in model.named_modules()]
    for target in lora.target_modules:  # PEFT complains only if none of them matches
        if not any(_is_named(name, target) for name in names):
            leaves = {name.rpartition(".")[2] for name in names if not name[-1:].isdigit()} - {""}
            raise LabError(f"lora.target_modules: the model has no '{target}'. {suggestion(target, leaves)}")
    return lora.target_modules


def _check_options_have_an_effect(model: PreTrainedModel, lora: AdapterConfig) -> None:
    """Refuse a layer, an exclusion or a pattern that the attached adapter shows no trace of."""
    modules, options = dict(model.named_modules()), lora.options
    adapted = [name for name, module in modules.items() if isinstance(module, LoraLayer)]
    for layer in lora.layers_to_transform or ():
        if not any(re.match(rf"\D*\.{layer}\.", name) for name in adapted):
            count = model.config.get_text_config().num_hidden_layers
            raise LabError(
                f"lora.layers_to_transform: layer {layer} has no module to adapt. The layers of "
                f"{model.name_or_path} are numbered from 0 to {count - 1}."
            )
    for excluded in options.exclude_modules or ():
        if not any(_is_named(name, excluded) and _is_target(name, model, lora) for name in modules):
            raise LabError(f"lora.options.exclude_modules: '{excluded}' is no target module. Remove it.")
    for key, patterns in {
        "rank_pattern": options.rank_pattern,
        "alpha_pattern": options.alpha_pattern,
    }.items():
        used = {get_pattern_key(list(patterns or ()), name) for name in adapted}
        for pattern in sorted((patterns or {}).keys() - used):
            raise LabError(f"lora.options.{key}: '{pattern}' applies to no adapted module. Remove it.")


def _is_target(name: str, model: PreTrainedModel, lora: AdapterConfig) -> bool:
    if lora.target_modules == ["all-linear"]:
        return name in linear_layers(model)
    return any(_is_named(name, target) for target in lora.target_modules)


def _is_named(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _check_new_adapter(model: PreTrainedModel) -> None:
    """Check the fast path with made-up B matrices, since the zeros that they start as would hide a fault."""
    generator = torch.Generator().manual_seed(0)
    made_up = {
        weight: 0.02 * torch.randn(weight.shape, generator=generator).to(weight)
        for name, weight in model.named_parameters()
        if ".lora_B." in name
    }
    with _with_values(made_up):
        check_once(model.eval())


@contextmanager
def _with_values(values: dict[torch.nn.Parameter, torch.Tensor]) -> Iterator[None]:
    current = {weight: weight.data for weight in values}
    try:
        for weight, data in values.items():
            weight.data = data
        yield
    finally:
        for weight, data in current.items():
            weight.data = data
