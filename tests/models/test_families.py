"""Sharing prefixes in models with a sliding window and in hybrids, against the plain forward pass."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import plain_logprobs
from peft import LoraConfig, get_peft_model
from tiny_families import WINDOW, tiny_of, windowed

from alignment_lab.config.recipe import ModelConfig
from alignment_lab.models.fast import forward, masks
from alignment_lab.models.fast.architectures import (
    HYBRID_FAMILIES,
    WINDOW_FAMILIES,
    continuing_length,
    sharing_length,
)
from alignment_lab.models.fast.batches import branches_of, find_forks, trunk_of
from alignment_lab.models.fast.check import check_fast_path
from alignment_lab.models.fast.forward import ForwardPath, all_logits, next_token_logits, path_of
from alignment_lab.models.loading import Model
from alignment_lab.models.memory import MemoryEstimate

FAMILIES = sorted(WINDOW_FAMILIES | HYBRID_FAMILIES)


def model_of(family, **options):
    return (windowed if family in WINDOW_FAMILIES else tiny_of)(family, **options)


def with_adapter(model):
    get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    return model.eval()


def nested_contexts():
    """Forks after 1 to 70 tokens, tails from one token, contexts inside others, a repeat, and two roots."""
    rng = np.random.default_rng(0)
    spine = rng.integers(2, 600, 80)
    cuts = [(0, 9), (1, 4), (2, 12), (13, 1), (13, 1), (13, 7), (30, 20), (31, 2), (70, 3), (70, 1)]
    forks = [np.append(spine[:at], rng.integers(2, 600, tail)) for at, tail in cuts]
    deeper = [np.append(forks[6][:44], rng.integers(2, 600, tail)) for tail in (1, 5)]
    return [spine, *forks, *deeper, spine[:1], spine[:13], spine[:14], forks[6][:40], forks[2]]


def assert_equals_plain(model, budgets):
    contexts = nested_contexts()
    expected = torch.stack([plain_logprobs(model, context)[-1] for context in contexts])
    for budget in budgets:
        with torch.no_grad():
            indices, logits = zip(*next_token_logits(model, contexts, budget), strict=True)
        order = np.concatenate(indices)
        assert sorted(order) == list(range(len(contexts)))
        actual = torch.cat(logits).double().log_softmax(-1)
        torch.testing.assert_close(actual, expected[order], atol=1e-4, rtol=0)


@torch.no_grad()
def tokens_computed(model, contexts, budget):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: counts.append(given[0].numel()))
    all_logits(model, contexts, budget)
    return sum(counts)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_scores_equal_the_plain_forward_without_and_with_an_adapter(family):
    model = model_of(family)
    check_fast_path(model)
    assert_equals_plain(model, budgets=[3, 40, 2048])
    check_fast_path(with_adapter(model))
    assert path_of(model) is ForwardPath.SHARED
    assert_equals_plain(model, budgets=[16, 128])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "mistral", "lfm2", "qwen3_5_text"])
def test_eager_attention_equals_the_plain_forward_too(family):
    assert_equals_plain(model_of(family, attention="eager"), budgets=[16, 128])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapters_gradients_equal_the_plain_forward(family):
    model, contexts = with_adapter(model_of(family)), nested_contexts()
    weights = [
        weight
        for name, weight in model.named_parameters()
        if weight.requires_grad and "vision" not in name and "visual" not in name
    ]
    plain = torch.stack([model(torch.tensor(each[None]), use_cache=False).logits[0, -1] for each in contexts])
    expected = torch.autograd.grad(plain.log_softmax(-1)[:, 5].mean(), weights)
    for budget in (40, 2048):
        loss = all_logits(model, contexts, budget).log_softmax(-1)[:, 5].mean()
        torch.testing.assert_close(torch.autograd.grad(loss, weights), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("family", ["gemma3_text", "lfm2"])
def test_a_model_that_checkpoints_its_layers_equals_the_plain_forward(family):
    model, contexts = model_of(family).train(), nested_contexts()
    model.gradient_checkpointing_enable()
    expected = torch.stack([plain_logprobs(model, context)[-1] for context in contexts])
    actual = all_logits(model, contexts, budget=40).double().log_softmax(-1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_demonstrations_and_a_shared_question_are_computed_once(family):
    rng = np.random.default_rng(0)
    demonstrations = rng.integers(2, 600, 60)
    questions = [np.append(demonstrations, np.full(20, token)) for token in range(2, 8)]
    options = [np.append(questions[0], np.full(6, token)) for token in range(8, 11)]
    assert tokens_computed(model_of(family), questions + options, budget=64) == 60 + 6 * 20 + 3 * 6


def test_a_hybrid_holds_only_so_many_copies_of_a_long_prefix():
    model, rows = tiny_of("lfm2"), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
    with torch.no_grad():
        all_logits(model, [np.append(np.arange(2, 66), token) for token in range(2, 10)], budget=16)
    assert rows == [1, 2, 2, 2, 2]


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5"])
def test_the_memory_estimate_covers_a_hybrids_copies_of_its_cache(family, byte_level, monkeypatch):
    model, held, right = tiny_of(family), [], forward._continued

    def measured(*given):
        logits, cache = right(*given)
        tensors = [cache.layers[1].keys, cache.layers[1].values]
        tensors += [cache.layers[index].recurrent_states[0] for index in (0, 2)]
        held.append(sum(each.nbytes for each in tensors if each is not None))
        return logits, cache

    monkeypatch.setattr(forward, "_continued", measured)
    with torch.no_grad():
        all_logits(model, [np.append(np.arange(2, 18), token) for token in range(2, 42)], budget=64)
    estimate = MemoryEstimate(Model.in_memory(model, byte_level, ModelConfig(token_budget=64)))
    assert max(held) < estimate.scoring(longest_prompt=17) - estimate._fixed


@pytest.mark.parametrize("family", FAMILIES)
def test_half_precision_passes_the_check_at_load(family):
    model = model_of(family, dtype=torch.bfloat16)
    check_fast_path(model)
    assert path_of(model) is ForwardPath.SHARED


@pytest.mark.parametrize("family", ["gemma3", "gpt_oss", "mistral"])
@pytest.mark.parametrize("wrong", [lambda window: None, lambda window: window + 1], ids=["none", "one more"])
def test_the_check_at_load_finds_a_wrong_window_however_long_it_is(family, wrong, monkeypatch):
    model, right = windowed(family), masks.sliding_window
    model.config.get_text_config().sliding_window = 4096
    monkeypatch.setattr(masks, "sliding_window", lambda config: wrong(right(config)))
    check_fast_path(model)
    assert path_of(model) is ForwardPath.BATCHED
    assert model.config.get_text_config().sliding_window == 4096


@pytest.mark.parametrize(
    ("family", "state"),
    [("lfm2", "conv_states"), ("qwen3_5_text", "conv_states"), ("qwen3_5_text", "recurrent_states")],
)
def test_the_check_at_load_finds_state_that_a_copy_of_the_cache_lacks(family, state, monkeypatch):
    def forgetful(cache, whole=forward.deepcopy):
        copied = whole(cache)
        if (kept := getattr(copied.layers[0], state)[0]) is not None:
            kept.zero_()
        return copied

    model = tiny_of(family)
    monkeypatch.setattr(forward, "deepcopy", forgetful)
    check_fast_path(model)
    assert path_of(model) is ForwardPath.BATCHED


def test_the_check_at_load_also_tries_the_batches_that_a_hybrid_trains_on(monkeypatch):
    model, right = tiny_of("lfm2"), forward._plain_rows
    monkeypatch.setattr(forward, "_plain_rows", lambda *given: ((at, -each) for at, each in right(*given)))
    check_fast_path(model)
    assert path_of(model) is ForwardPath.SINGLE


def test_what_is_not_known_to_be_exact_keeps_the_plain_path():
    assert sharing_length(tiny_of("gemma3_text", use_bidirectional_attention=True)) == 0
    assert sharing_length(tiny_of("llama", sliding_window=WINDOW)) == WINDOW
    assert sharing_length(tiny_of("lfm2")) == continuing_length(tiny_of("llama")) == 0
    model = windowed("gemma3_text", max_position_embeddings=64)
    model.config.rope_parameters["full_attention"] |= {"rope_type": "dynamic", "factor": 2.0}
    assert sharing_length(model) == 64


@given(st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=7), min_size=1, max_size=10))
def test_forks_that_cost_nothing_leave_each_distinct_token_once(contexts):
    def count(branches, start):
        forks, rest = find_forks(branches, start, least_saving=0)
        ends = [len(trunk_of(fork).tokens) for fork in forks]
        own = sum(len(branch.tokens) - start for branch in rest) + sum(end - start for end in ends)
        return own + sum(map(count, forks, ends))

    distinct = {tuple(context[: n + 1]) for context in contexts for n in range(len(context))}
    assert count(branches_of([np.array(context) for context in contexts]), 0) == len(distinct)
