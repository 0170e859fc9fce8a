"""A real tokenizer and randomly initialised models that need no download, for the checks and the tests."""

from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from alignment_lab import bundled

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Weights large enough that a wrong mask or position changes the logits by far more than 1e-4.
TINY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 0,
}


def byte_level_tokenizer(vocab_size: int = 600) -> Any:
    """GPT-2's kind, trained here: no BOS, and offsets that leave out a token's leading space."""
    backend = ByteLevelBPETokenizer(trim_offsets=True)
    answers = " ".join(f"Answer: ({letter}) It's {letter}" for letter in "ABCD")
    header = "The following are multiple choice questions (with answers) about English words. Question:"
    words = [f" {word}" for word in (bundled.DATA_GEN / "words.txt").read_text().split()]
    special = ["<|im_end|>", "<|im_start|>"]
    corpus = [f"{header} {answers}"] * 500 + words
    backend.train_from_iterator(
        corpus, vocab_size, min_frequency=1, special_tokens=special, show_progress=False
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token=special[0], chat_template=CHATML
    )


def random_network(
    family: str = "llama",
    vocab_size: int = 600,
    attention: str | None = None,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Any:
    """Tiny unless `options` say otherwise. An option of `...` keeps the family's own default."""
    wanted = {key: value for key, value in (TINY | options).items() if value is not ...}
    config = AutoConfig.for_model(family, vocab_size=vocab_size, **wanted)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype).eval()
