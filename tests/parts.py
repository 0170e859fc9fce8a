"""Real tokenizers, tiny random models, and the plain forward pass that results are compared with."""

import shutil
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer, processors
from transformers import AutoConfig, AutoModelForCausalLM, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

ROOT = Path(__file__).parents[1]
REAL_DATA = ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(not REAL_DATA.is_dir(), reason=f"no real data sets in {REAL_DATA}")

# Each lays out turns as its family does. They differ in who writes the BOS and in what precedes a response.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
HEADERS = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


def byte_level_tokenizer(vocab_size=600):
    """GPT-2's kind, trained here: no BOS, and offsets that leave out a token's leading space."""
    backend = ByteLevelBPETokenizer(trim_offsets=True)
    answers = " ".join(f"Answer: ({letter}) It's {letter}" for letter in "ABCD")
    header = "The following are multiple choice questions (with answers) about English words. Question:"
    corpus = [f"{header} {answers}"] * 500 + (ROOT / "data_gen/words.txt").read_text().split()
    special = ["<|im_end|>", "<|im_start|>"]
    backend.train_from_iterator(corpus, vocab_size=vocab_size, special_tokens=special, show_progress=False)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token=special[0], chat_template=CHATML
    )


def sentencepiece_tokenizer(folder):
    shutil.copy(files("mistral_common") / "data/tokenizer.model.v1", folder / "tokenizer.model")
    return LlamaTokenizer.from_pretrained(folder, add_bos_token=True, chat_template=INST)


def llama3_tokenizer():
    special = ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
    ranks = str(files("llama_models") / "llama3/tokenizer.model")
    backend = TikTokenConverter(ranks, extra_special_tokens=special).converted()
    bos = processors.TemplateProcessing(
        single=f"{special[0]} $A", special_tokens=[(special[0], backend.token_to_id(special[0]))]
    )
    backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), bos])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=special[0], eos_token=special[1], chat_template=HEADERS
    )


def tiny_network(family="llama", vocab_size=600, attention=None, seed=0, **options):
    """Its weights are large enough that a wrong mask or position changes the logits by far more than 1e-4."""
    sizes = {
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
    wanted = {key: value for key, value in (sizes | options).items() if value is not ...}
    config = AutoConfig.for_model(family, vocab_size=vocab_size, **wanted)
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float32).eval()


def save_model(folder, tokenizer, family="llama", **options):
    tiny_network(family, len(tokenizer), **options).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def plain_logprobs(network, ids):
    """(T, V) from one unpadded sequence, with none of our code."""
    return network(input_ids=torch.tensor([list(ids)]), use_cache=False).logits[0].double().log_softmax(-1)


def plain_scores(network, tokenizer, prompt, options):
    """Log-probabilities of the identifier and the letters, where ` (`, the letter and `)` are tokens."""
    answered = [tokenizer.encode(f"{prompt} ({letter})") for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ"[:options]]
    assert tokenizer.decode(answered[0][-3:]).strip() == "(A)"
    logprobs = plain_logprobs(network, answered[0])
    return logprobs[-4, answered[0][-3]].item(), [logprobs[-3, ids[-2]].item() for ids in answered]
