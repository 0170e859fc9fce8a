"""New LoRA adapters for training, and the digest of a saved one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors import SafetensorError
from transformers import PreTrainedModel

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
    targets = "all-linear" if lora.target_modules == ["all-linear"] else lora.target_modules
    names = [name for name, _ in model.named_modules()]
    for target in () if targets == "all-linear" else targets:  # PEFT complains only if none of them matches
        if not any(f".{name}".endswith(f".{target}") for name in names):
            leaves = {name.rpartition(".")[2] for name in names if not name[-1:].isdigit()} - {""}
            raise LabError(f"lora.target_modules: the model has no '{target}'. {suggestion(target, leaves)}")
    config = LoraConfig(task_type="CAUSAL_LM", r=lora.r, lora_alpha=lora.lora_alpha, target_modules=targets)
    try:
        adapted = get_peft_model(model, config)
    except ValueError as error:
        raise LabError(f"lora.target_modules does not fit {model.name_or_path}: {error}") from error
    try:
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
