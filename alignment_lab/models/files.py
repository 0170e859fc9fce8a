"""Finding a model's files, on the hub or in a folder, and saying what to do when they cannot be had."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pickle import UnpicklingError

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)
from safetensors import SafetensorError

from alignment_lab.errors import LabError

# In the order in which transformers looks for them.
_CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_MODEL_ADVICE = (
    "It must be a causal language model that transformers knows, saved with its tokenizer. "
    "Its own code is run only with trust_remote_code."
)


def locate(name: str, revision: str | None) -> tuple[str, str | None]:
    """Return a folder's full path, or a hub name with its commit, so that all files come from one commit."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if (folder / "adapter_config.json").is_file():
            raise LabError(f"{name} is an adapter. Give its base as the model, and this folder as --adapter.")
        return str(folder.resolve()), None
    with explained(name):
        return name, Path(hf_hub_download(name, "config.json", revision=revision)).parent.name


def checkpoint_files(source: str, commit: str | None) -> list[Path]:
    """List the files of weights that transformers would load, downloading them if need be."""

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(source, name, revision=commit)) if commit else Path(source, name)

    for name in _CHECKPOINTS:
        with suppress(EntryNotFoundError):
            if (file := fetch(name)).is_file():
                break
    else:
        raise LabError(f"{source} has no model.safetensors or pytorch_model.bin. Use a complete checkpoint.")
    if file.suffix != ".json":
        return [file]
    return [fetch(shard) for shard in sorted(set(json.loads(file.read_bytes())["weight_map"].values()))]


def adapter_weight_files(folder: Path) -> list[Path]:
    """List an adapter's files of weights, and refuse a folder that holds no adapter."""
    weights = list(folder.glob("adapter_model.*"))
    loadable = any(file.name in ("adapter_model.safetensors", "adapter_model.bin") for file in weights)
    if not loadable or not (folder / "adapter_config.json").is_file():
        inside = sorted(folder.glob("*/**/adapter_config.json"))
        remedy = f"Did you mean {inside[-1].parent}?" if inside else "Give a folder that PEFT saved."
        raise LabError(f"{folder} lacks adapter_config.json or adapter_model.safetensors. {remedy}")
    return weights


@contextmanager
def explained(name: str, advice: str = _MODEL_ADVICE) -> Iterator[None]:
    """Turn the libraries' failures to fetch or read `name` into advice."""
    try:
        yield
    except ImportError as error:
        raise LabError(f"{name} needs a package that is not installed: {str(error).strip()}") from error
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        HfHubHTTPError,
        SafetensorError,
        UnpicklingError,
    ) as error:
        if any(isinstance(cause, GatedRepoError) for cause in (error, error.__cause__)):
            raise LabError(
                f"{name} is gated. Accept its licence at https://huggingface.co/{name}, then run "
                "'hf auth login' or set HF_TOKEN. A folder with a copy of it works too."
            ) from error
        if isinstance(error, LocalEntryNotFoundError):
            raise LabError(
                f"'{name}' is neither a folder nor in the cache, and the hub could not be reached or refused "
                "it. Check the name, the connection and HF_HUB_OFFLINE, or give the path of a folder."
            ) from error
        if isinstance(error, HfHubHTTPError | HFValidationError):
            raise LabError(
                f"'{name}' is neither a folder nor a model that the hub will serve. Check the spelling "
                "and the revision. For a private model, run 'hf auth login' or set HF_TOKEN."
            ) from error
        reason = str(error).strip().partition("\n")[0]
        raise LabError(f"{name} cannot be loaded: {reason}\n{advice}") from error
