"""Greedy decoding against transformers' own `generate`, one prompt at a time."""

import pytest
import torch
from scorers import eval_set
from tiny_families import tiny_of, windowed

from alignment_lab.config.recipe import ModelConfig
from alignment_lab.models.fast.architectures import HYBRID_FAMILIES, SHARING_FAMILIES, WINDOW_FAMILIES
from alignment_lab.models.generation import generate
from alignment_lab.models.loading import Model
from alignment_lab.models.local import LocalScorer
from alignment_lab.questions.encoded import encode_eval_set
from alignment_lab.questions.question import Question
from alignment_lab.questions.written import MAX_NEW_TOKENS, is_settled

pytestmark = pytest.mark.slow
QUESTIONS = [
    Question(str(at), f"Which is {word}?", ("Sun", "Mars", "Io")[: 2 + at % 2], 0)
    for at, word in enumerate(["a star", "a moon of a planet", "a star", "red", "a star"])
]


def stock_texts(module, tokenizer, encoded, max_length=500):
    """What transformers writes, up to the token that settles the answer."""
    texts = []
    for item in encoded.items:
        ids = torch.tensor([item.ids.tolist()])
        limit = min(MAX_NEW_TOKENS, max_length - len(item.ids) + 1)
        ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
        new = module.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=limit, **ends
        )[0, ids.shape[1] :]
        heads = [tokenizer.decode(new[: size + 1], skip_special_tokens=True) for size in range(len(new))]
        texts.append(next((head for head in heads if is_settled(head, item.question)), heads[-1]))
    return texts


def network(tokenizer, family="llama", build=tiny_of, **options):
    module = build(family, len(tokenizer), **options)
    module.generation_config.eos_token_id = None
    return module


@pytest.mark.parametrize("family", sorted(SHARING_FAMILIES))
def test_shared_decoding_writes_what_transformers_does(family, byte_level):
    module, encoded = network(byte_level, family), encode_eval_set(eval_set(QUESTIONS[:4]), byte_level, 500)
    longest = max(len(item.ids) for item in encoded.items)
    ours = generate(module, byte_level, encoded, longest + 5, 2048)
    assert ours == stock_texts(module, byte_level, encoded, longest + 5)
    assert any(ours)


@pytest.mark.parametrize("family", sorted(WINDOW_FAMILIES | HYBRID_FAMILIES))
def test_decoding_past_a_window_or_in_a_hybrid_writes_what_transformers_does(family, byte_level):
    module = network(byte_level, family, windowed if family in WINDOW_FAMILIES else tiny_of)
    encoded = encode_eval_set(eval_set(QUESTIONS[:3]), byte_level, 500)
    max_length = max(len(item.ids) for item in encoded.items) + 7
    expected = stock_texts(module, byte_level, encoded, max_length)
    assert any(expected)
    for budget in (24, 2048):
        assert generate(module, byte_level, encoded, max_length, budget) == expected


@pytest.mark.parametrize(
    ("family", "options", "budget"),
    [("llama", {}, 2048), ("llama", {}, 24), ("mistral", {"sliding_window": 16}, 2048), ("bloom", {}, 2048)],
)
def test_the_checkpoints_sampling_and_penalties_are_ignored(family, options, budget, byte_level):
    module = network(byte_level, family, **options)
    scorer = LocalScorer(Model.in_memory(module, byte_level, ModelConfig(token_budget=budget)))
    encoded = scorer.encode(eval_set(QUESTIONS))
    expected, done = stock_texts(module, byte_level, encoded), []
    config = module.generation_config
    config.update(
        do_sample=True, temperature=9.0, repetition_penalty=5.0, no_repeat_ngram_size=1, num_beams=2
    )
    with scorer.loaded():
        assert scorer.generate(encoded, done.append) == expected
    assert sum(done) == len(QUESTIONS)
    assert module.generation_config is config


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_some_replies_end_while_the_others_go_on(family, byte_level):
    module, encoded = network(byte_level, family), encode_eval_set(eval_set(QUESTIONS), byte_level, 500)
    prompts = [torch.tensor([item.ids.tolist()]) for item in encoded.items]
    written = [
        module.generate(ids, max_new_tokens=MAX_NEW_TOKENS)[0, ids.shape[1] :].tolist() for ids in prompts
    ]
    end = written[1][3]
    module.generation_config.eos_token_id = [end]
    cut = [each[: each.index(end)] if end in each else each for each in written]
    assert generate(module, byte_level, encoded, 500, 2048) == byte_level.batch_decode(
        cut, skip_special_tokens=True
    )
