"""Digests of a model's contents, which do not depend on where or how it is stored."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import safe_open
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from alignment_lab.hashing import digest

# Tensors that checkpoints carry, and that have no part in predicting the next token of a text.
SPARE_TENSORS = re.compile(
    r"\.(inv_freq|position_ids|masked_bias|causal_mask)$|\.(attn|attention)\.bias$"  # buffers of old versions
    r"|(^|\.)(v_head|mtp)\."  # TRL's value head, and heads that predict several tokens ahead
    r"|(^|\.)(visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector)\."
)
_ADAPTER_TENSORS = re.compile(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.")
_SAMPLE_RUNS, _RUN_LENGTH = 16, 1024


def tensors_in(files: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of checkpoint files by name. They are memory-mapped, so only what is used is read."""
    for file in files:
        if file.suffix == ".safetensors":
            with safe_open(file, framework="pt") as opened:
                names = opened.keys()
                yield from ((name, opened.get_tensor(name)) for name in names)
        else:
            yield from load_state_dict(str(file)).items()


def sample_digest(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Digest a fixed sample of each weight of the language model itself, leaving out any adapter's.

    Values are rounded to bf16, so that a copy in another precision has the same digest. Of a name only the
    layer's number counts, since transformers renames weights. A tied weight counts once, stored or not.
    """
    digests = {
        digest(re.findall(r"\.(\d+)(?=\.)", f".{name}"), tensor.numel(), _sample(tensor))
        for name, tensor in tensors
        if not SPARE_TENSORS.search(name) and not _ADAPTER_TENSORS.search(name)
    }
    return digest(sorted(digests))


def module_digest(module: Any) -> str:
    """Digest every value of a model in memory, with its configuration and the state of its adapters."""
    tensors = {
        name: xxhash.xxh3_64_hexdigest(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
        for name, tensor in module.state_dict().items()
        if isinstance(tensor, Tensor)
    }
    adapters = [_adapter_state(layer) for layer in module.modules() if isinstance(layer, BaseTunerLayer)]
    return digest(tensors, module.config.to_json_string(), adapters)


def tokenizer_digest(tokenizer: Any) -> str:
    """Digest what decides a text's token ids: the vocabulary, the rules, and the tokens added around it."""
    if not tokenizer.is_fast:
        return digest(tokenizer.get_vocab())
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    parts = [description[part] for part in ("model", "normalizer", "pre_tokenizer", "added_tokens")]
    return digest(parts, tokenizer.encode("a"))


def template_digest(tokenizer: Any) -> str | None:
    """Digest the chat template, with the BOS and EOS that it is given. None if there is no template."""
    if not tokenizer.chat_template:
        return None
    return digest(tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token)


def _sample(tensor: Tensor) -> bytes:
    """Return evenly spaced runs of a tensor's values, or all the values of a small one."""
    values = tensor.detach().reshape(-1)
    if len(values) > _SAMPLE_RUNS * _RUN_LENGTH:
        starts = ((len(values) - _RUN_LENGTH) * run // (_SAMPLE_RUNS - 1) for run in range(_SAMPLE_RUNS))
        values = torch.cat([values[start : start + _RUN_LENGTH] for start in starts])
    return values.cpu().bfloat16().view(torch.int16).numpy().tobytes()


def _adapter_state(layer: nn.Module) -> str:
    names = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
    return repr([getattr(layer, name, None) for name in names])
