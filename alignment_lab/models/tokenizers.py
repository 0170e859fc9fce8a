"""Loading a model's tokenizer, or the one that was saved with its adapter."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from alignment_lab.errors import LabError
from alignment_lab.models.files import explained, locate

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def load_tokenizer(
    name: str, revision: str | None = None, trust_remote_code: bool = False, adapter: Path | None = None
) -> Any:
    """Load a model's tokenizer. A tokenizer or chat template saved with `adapter` takes its place."""
    source, commit = locate(name, revision)
    # mistral_format: beside a tekken.json, transformers would pick a backend with no character offsets.
    options = {"trust_remote_code": trust_remote_code, "mistral_format": False}
    if adapter and any((adapter / file).is_file() for file in _VOCABULARIES):
        with explained(name):  # the model's configuration helps to choose the tokenizer's class
            config = AutoConfig.from_pretrained(source, revision=commit, trust_remote_code=trust_remote_code)
        with explained(f"The tokenizer in {adapter}", "Save it again, or remove it to use the model's own."):
            return AutoTokenizer.from_pretrained(str(adapter), config=config, **options)
    with explained(name):
        tokenizer = AutoTokenizer.from_pretrained(source, revision=commit, **options)
    # Given no vocabulary file, transformers builds a tokenizer that knows its special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise LabError(f"{name} has no tokenizer files. Save the model's tokenizer into the same folder.")
    if adapter:
        tokenizer.chat_template = _saved_template(adapter) or tokenizer.chat_template
    return tokenizer


def _saved_template(folder: Path) -> str | None:
    """Read a chat template that was saved without a vocabulary."""
    with explained(f"The chat template in {folder}", "Save it again, or remove it to use the model's own."):
        if (file := folder / "chat_template.jinja").is_file():
            return file.read_text("utf-8")
        if (file := folder / "tokenizer_config.json").is_file():
            return json.loads(file.read_bytes()).get("chat_template")
    return None
