"""Real tokenizers, tiny random models, and the plain forward pass that results are compared with."""

import shutil
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from stand_ins import random_network as tiny_network
from tokenizers import processors
from transformers import LlamaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from alignment_lab.config.recipe import Recipe
from alignment_lab.data_gen.sources import TrainingSource

ROOT = Path(__file__).parents[2]
REAL_DATA = ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(not REAL_DATA.is_dir(), reason=f"no real data sets in {REAL_DATA}")

# Each lays out turns as its family does. They differ in who writes the BOS and in what precedes a response.
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
HEADERS = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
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


def training_groups(data, seed):
    return TrainingSource(Recipe(model={"name": "any"}, schemes=[], data=data)).groups(seed)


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
