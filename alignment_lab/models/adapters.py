"""Putting LoRA adapters on a model and taking them off, leaving its weights as they were."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.utils import get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from safetensors import SafetensorError
from transformers import PreTrainedModel

from alignment_lab.config.recipe import AdapterConfig
from alignment_lab.errors import LabError, suggestion
from alignment_lab.hashing import digest, digest_files
from alignment_lab.models.files import explained
from alignment_lab.storage import read_json


def adapter_fingerprint(folder: Path) -> str:
    weights = list(folder.glob("adapter_model.*"))
    if not weights or not (folder / "adapter_config.json").is_file():
        inside = sorted(folder.glob("**/adapter_config.json"))
        remedy = f"Did you mean {inside[-1].parent}?" if inside else "Give a folder that PEFT saved."
        raise LabError(f"{folder} lacks adapter_config.json or adapter_model.safetensors. {remedy}")
    # Where its base lies changes no score, and users correct that line after moving a run.
    config = read_json(folder / "adapter_config.json") | {"base_model_name_or_path": None}
    return digest(config, digest_files(weights))


@contextmanager
def new_adapter(network: PreTrainedModel, lora: AdapterConfig) -> Iterator[PeftModel]:
    """A trainable adapter that starts as the identity, drawn from torch's global seed."""
    targets = "all-linear" if lora.target_modules == ["all-linear"] else lora.target_modules
    names = [name for name, _ in network.named_modules()]
    for target in () if targets == "all-linear" else targets:  # PEFT is content if any one of them matches
        if not any(f".{name}".endswith(f".{target}") for name in names):
            leaves = {name.rpartition(".")[2] for name in names if not name[-1:].isdigit()} - {""}
            raise LabError(f"lora.target_modules: the model has no '{target}'. {suggestion(target, leaves)}")
    config = LoraConfig(task_type="CAUSAL_LM", r=lora.r, lora_alpha=lora.lora_alpha, target_modules=targets)
    with _attached(network, config, "lora.target_modules") as adapted:
        yield adapted


@contextmanager
def saved_adapter(network: PreTrainedModel, folder: Path | None) -> Iterator[None]:
    """`network` computes with the adapter in `folder`, if any. Merging it in would change outputs."""
    if folder is None:
        yield
        return
    with explained(str(folder)):
        config = PeftConfig.from_pretrained(str(folder))
    require_plain_lora(config, str(folder))
    config.inference_mode = True
    with _attached(network, config, str(folder)) as adapted:
        _load_weights(adapted, folder)
        adapted.eval()
        yield


def start_from(adapted: PeftModel, folder: Path) -> Callable[[], AbstractContextManager[None]]:
    """Give the adapter the weights in `folder`. Inside the returned context it has them again."""
    _load_weights(adapted, folder)
    started = {weight: weight.detach().clone() for weight in adapted.parameters() if weight.requires_grad}

    @contextmanager
    def as_started() -> Iterator[None]:
        current = {weight: weight.data for weight in started}
        try:
            for weight, data in started.items():
                weight.data = data
            yield
        finally:
            for weight, data in current.items():
                weight.data = data

    return as_started


def require_plain_lora(config: PeftConfig, source: str) -> None:
    """Other kinds may act in PEFT's own forward pass, which scoring does not go through."""
    if not isinstance(config, LoraConfig) or config.alora_invocation_tokens:
        raise LabError(f"{source} is not plain LoRA. Merge it into its base, and score that model.")


def save_adapter(adapted: PeftModel, folder: Path) -> None:
    # Left on "auto", PEFT asks the hub whether the vocabulary was resized.
    try:
        adapted.save_pretrained(str(folder), save_embedding_layers=False)
    except SafetensorError as error:  # its word for a full disk
        raise OSError(str(error)) from error


@contextmanager
def _attached(network: PreTrainedModel, config: LoraConfig, source: str) -> Iterator[PeftModel]:
    try:
        adapted = get_peft_model(network, config)
    except ValueError as error:
        raise LabError(f"{source} does not fit {network.name_or_path}: {error}") from error
    try:
        yield adapted
    finally:
        adapted.unload()
        network.eval()


def _load_weights(adapted: PeftModel, folder: Path) -> None:
    """Strictly: PEFT only warns about weights that find no place, and about places that get no weights."""
    with explained(str(folder)):
        weights = load_peft_weights(str(folder), device="cpu")
    needed = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    possible = get_peft_model_state_dict(adapted, save_embedding_layers=True)
    wrong = [key for key in needed if key not in weights] + [
        key for key, tensor in weights.items() if key not in possible or possible[key].shape != tensor.shape
    ]
    if wrong:
        raise LabError(
            f"{folder} does not fit this model: {len(wrong)} weights are missing, extra or of another "
            f"shape, such as {wrong[0]}. Give the model that the adapter was trained on."
        )
    set_peft_model_state_dict(adapted, weights)
