"""Finding a model's files, on the hub or in a folder, and saying what to do when they cannot be had."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from safetensors import SafetensorError
from transformers import AutoTokenizer

from alignment_lab.errors import LabError


def locate(name: str, revision: str | None) -> tuple[str, str | None]:
    """A folder's full path, or a hub name with its commit, so that all files come from one commit."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if (folder / "adapter_config.json").is_file():
            raise LabError(f"{name} is an adapter. Give its base as the model, and this folder as --adapter.")
        return str(folder.resolve()), None
    with explained(name):
        return name, Path(hf_hub_download(name, "config.json", revision=revision)).parent.name


def load_tokenizer(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    source, commit = locate(name, revision)
    with explained(name):
        tokenizer = AutoTokenizer.from_pretrained(
            source, revision=commit, trust_remote_code=trust_remote_code
        )
    # Given no vocabulary file, transformers builds a tokenizer that knows its special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise LabError(f"{name} has no tokenizer files. Save the model's tokenizer into the same folder.")
    return tokenizer


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn the libraries' failures to fetch or read `name` into advice."""
    try:
        yield
    except (OSError, ValueError, HfHubHTTPError, SafetensorError, UnpicklingError) as error:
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
        raise LabError(
            f"{name} cannot be loaded: {reason}\nIt must be a causal language model that transformers "
            "knows, saved with its tokenizer. Its own code is run only with trust_remote_code."
        ) from error
