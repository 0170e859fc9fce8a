import copy
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import plain_logprobs, tiny_network
from peft import LoraConfig, get_peft_model
from tiny_families import tiny_of, windowed

from alignment_lab.models.fast import attention, linear, llama
from alignment_lab.models.fast.architectures import SHARING_FAMILIES, sharing_length
from alignment_lab.models.fast.check import check_fast_path
from alignment_lab.models.fast.forward import ForwardPath, next_token_logits, path_of
from alignment_lab.models.fast.prefix_tree import PrefixTree

NO_HEADS = dict.fromkeys(["num_attention_heads", "num_key_value_heads", "max_position_embeddings"], ...)
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 16,
}
NOT_ALWAYS_SHARED = {
    "length-dependent RoPE": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}),
    "recurrent": ("mamba", {**NO_HEADS, "state_size": 4, "intermediate_size": ...}),
    "hybrid": (
        "jamba",
        {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
    ),
    "ALiBi": ("bloom", {"max_position_embeddings": ...}),
    "positions from the mask": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2}),
}


def branching_contexts():
    """Nested shared prefixes, a repeat, contexts inside others, and two roots; 1 to 32 tokens long."""
    rng = np.random.default_rng(0)
    contexts = [rng.integers(2, 600, 20), rng.integers(2, 600, 1)]
    for _ in range(14):
        parent = contexts[rng.integers(len(contexts))]
        contexts.append(
            np.concatenate([parent[: rng.integers(1, 25)], rng.integers(2, 600, rng.integers(9))])
        )
    return [*contexts, contexts[0], contexts[0][:7]]


def ours(model, contexts, row_tokens=512):
    found = {}
    for indices, logits in next_token_logits(model, contexts, row_tokens):
        assert found.keys().isdisjoint(indices.tolist())
        found |= dict(zip(indices.tolist(), logits, strict=True))
    return torch.stack([found[index] for index in range(len(contexts))])


def assert_equals_plain(model, row_tokens):
    check_fast_path(model)
    assert path_of(model) is ForwardPath.SHARED
    contexts = branching_contexts()
    expected = torch.stack([plain_logprobs(model, context)[-1] for context in contexts])
    for size in row_tokens:
        with torch.no_grad():
            actual = ours(model, contexts, size).double().log_softmax(-1)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", sorted(SHARING_FAMILIES))
def test_every_family_that_shares_prefixes_equals_its_plain_forward(family):
    model = tiny_of(family)
    assert sharing_length(model) > 32
    assert_equals_plain(model, row_tokens=[7, 512])


@pytest.mark.parametrize("family", sorted(SHARING_FAMILIES))
def test_every_family_passes_the_check_at_load_in_half_precision(family):
    model = tiny_of(family, dtype=torch.bfloat16)
    check_fast_path(model)
    assert path_of(model) is ForwardPath.SHARED


LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 16,
}


@pytest.mark.parametrize(
    "options",
    [
        {
            "num_key_value_heads": 4,
            "head_dim": 16,
            "attention_bias": True,
            "mlp_bias": True,
            "hidden_act": "gelu",
        },
        {
            "num_key_value_heads": 1,
            "rope_parameters": LLAMA_3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        },
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}},
    ],
)
def test_llamas_direct_path_equals_its_plain_forward_in_every_shape(options, monkeypatch):
    monkeypatch.setitem(attention.BLOCK_QUERIES, "cpu", 5)
    model = tiny_network(**options)
    assert llama.applies(model)
    assert_equals_plain(model, row_tokens=[1, 16, 512])


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3"])
def test_llamas_relatives_take_its_direct_path_unless_they_have_a_window(family):
    model = tiny_of(family, sliding_window=None)
    for name, weight in model.named_parameters():
        if name.endswith(("norm.weight", "bias")):
            weight.data.normal_(1, 0.2)
    assert llama.applies(model) and not llama.applies(windowed(family))
    assert_equals_plain(model, row_tokens=[7, 512])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch lacks oneDNN")
@pytest.mark.parametrize(("onednn", "least_scores"), [(False, 0), (True, 0), (True, 10**9)])
def test_every_attention_kernel_equals_the_plain_forward(onednn, least_scores, monkeypatch):
    monkeypatch.setattr(linear, "_AVX512", onednn)
    monkeypatch.setattr(attention, "_LEAST_HEAD_SCORES", least_scores)
    monkeypatch.setitem(attention.BLOCK_QUERIES, "cpu", 3)
    assert_equals_plain(tiny_network(), row_tokens=[7, 512])


def test_a_head_that_is_widened_in_slices_gives_the_logits_and_gradient_of_a_whole_one(monkeypatch):
    monkeypatch.setattr(linear, "_WIDENED_AT_A_TIME", 7 * 32)
    head = torch.nn.Linear(32, 100, dtype=torch.bfloat16).requires_grad_(False)
    hidden, direction = torch.randn(1, 5, 32, requires_grad=True), torch.randn(1, 5, 100)
    both = linear.in_fp32(head, hidden), copy.deepcopy(head).float()(hidden)
    torch.testing.assert_close(*([each, *torch.autograd.grad(each, hidden, direction)] for each in both))


@pytest.fixture
def two_lanes(monkeypatch):
    monkeypatch.setattr("alignment_lab.models.fast.forward._CPU_ROW_TOKENS", 4)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    with ThreadPoolExecutor() as later:
        left = torch.get_num_threads(), later.submit(torch.get_num_threads).result()
    torch.set_num_threads(threads)
    assert left == (2, 2)


def test_rows_in_two_lanes_equal_the_plain_forward(two_lanes):
    model, threads = tiny_network(num_hidden_layers=4), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(
        lambda *_: threads.append(torch.get_num_threads())
    )
    assert_equals_plain(model, row_tokens=[8, 512])
    assert 1 in threads


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_call", [1, 2, 7])
def test_an_error_in_one_lane_ends_both_and_reaches_the_caller(two_lanes, error, failing_call):
    model, calls = tiny_network(num_hidden_layers=4), count(1)

    def fail(*_):
        if next(calls) == failing_call:
            raise error

    model.model.layers[1].mlp.up_proj.register_forward_hook(fail)
    with torch.no_grad(), pytest.raises(error):
        ours(model, branching_contexts())


def test_a_hook_on_one_of_llamas_layers_is_not_passed_over():
    model = tiny_network()
    model.model.layers[0].mlp.register_forward_hook(lambda *call: -call[2])
    assert_equals_plain(model, row_tokens=[7, 512])


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_eager_attention_obeys_the_tree_mask(family):
    assert_equals_plain(tiny_network(family, attention="eager"), row_tokens=[1, 512])


@pytest.mark.parametrize("kind", NOT_ALWAYS_SHARED)
def test_models_that_cannot_share_still_equal_their_plain_forward(kind):
    family, options = NOT_ALWAYS_SHARED[kind]
    model = tiny_network(family, **options)
    assert sharing_length(model) < max(map(len, branching_contexts()))
    assert_equals_plain(model, row_tokens=[7, 512])


def test_a_row_may_be_longer_than_the_table_of_absolute_positions():
    assert_equals_plain(tiny_network("gpt2", max_position_embeddings=33), row_tokens=[40, 512])


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_each_distinct_token_goes_through_the_model_once(family):
    model, contexts, seen = tiny_network(family), branching_contexts(), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    ours(model, contexts, row_tokens=9)
    assert sum(seen) == len({tuple(context[: n + 1]) for context in contexts for n in range(len(context))})
    assert max(seen) <= 9


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("row_tokens", [6, 512])
def test_gradients_equal_the_plain_forward_also_across_rows(row_tokens, family):
    model, contexts = tiny_network(family), branching_contexts()
    weights = list(model.parameters())
    plain = sum(model(torch.tensor(c[None])).logits[0, -1].log_softmax(-1)[5] for c in contexts)
    shared = ours(model, contexts, row_tokens).log_softmax(-1)[:, 5].sum()
    torch.testing.assert_close(
        torch.autograd.grad(shared, weights), torch.autograd.grad(plain, weights), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_head_of_a_half_precision_model_runs_in_fp32(family):
    model, states = tiny_network(family).bfloat16(), []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0].reshape(-1, 32)[-1]))
    with torch.no_grad():
        logits = ours(model, [np.arange(2, 12)])[0]
    torch.testing.assert_close(logits, model.lm_head.weight.float() @ states[0].float(), atol=1e-5, rtol=0)
    assert len(logits.unique()) > len(logits.bfloat16().unique())
    assert model.lm_head.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_adapter_in_half_precision_errs_no_more_than_pefts_own_forward(dtype):
    model, contexts = tiny_network().to(dtype), branching_contexts()
    get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    with torch.no_grad():
        shared = ours(model, contexts, row_tokens=16).double().log_softmax(-1)
    plain, exact = (
        torch.stack([plain_logprobs(each, context)[-1] for context in contexts])
        for each in (model, copy.deepcopy(model).float())
    )
    assert (shared - exact).norm() < 1.5 * (plain - exact).norm()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch lacks oneDNN")
@pytest.mark.parametrize(("family", "options"), [("llama", {"mlp_bias": True}), ("qwen2", {})])
def test_frozen_layers_give_the_same_scores_and_gradients_through_onednn(family, options, monkeypatch):
    monkeypatch.setattr(linear, "_AVX512", True)
    model, contexts = tiny_network(family, **options).requires_grad_(False), branching_contexts()
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_()
    trained = [model.get_input_embeddings().weight, model.model.layers[0].mlp.up_proj.weight]
    trained = [each.requires_grad_() for each in trained]
    plain = sum(model(torch.tensor(c[None])).logits[0, -1].log_softmax(-1)[5] for c in contexts)
    with torch.profiler.profile() as profile:
        shared = ours(model, contexts, row_tokens=9).log_softmax(-1)[:, 5].sum()
    assert any(event.name == "mkldnn::_linear_pointwise" for event in profile.events())
    torch.testing.assert_close(
        *([each, *torch.autograd.grad(each, trained)] for each in (shared, plain)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_bf16_without_its_kernels_multiplies_in_fp32_and_is_as_exact_as_torchs_own(family, monkeypatch):
    monkeypatch.setattr(linear, "_BF16_KERNELS", False)
    model, contexts = tiny_of(family, dtype=torch.bfloat16), branching_contexts()
    torch.manual_seed(0)
    get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))

    def with_gradients(network, logits):
        trained = [each for each in network.parameters() if each.requires_grad]
        gradients = torch.autograd.grad(logits.log_softmax(-1)[:, 5].sum(), trained)
        return logits.detach(), torch.cat([each.flatten() for each in gradients])

    def plain(network):
        rows = [network(torch.tensor(context[None])).logits[0, -1].float() for context in contexts]
        return with_gradients(network, torch.stack(rows))

    with torch.profiler.profile(record_shapes=True) as profile:
        shared = with_gradients(model, ours(model, contexts, row_tokens=9))
    products = [each for each in profile.events() if re.search("mm_?$|flash_attention", each.name)]
    assert products and not any("c10::BFloat16" in each.input_dtypes for each in products)
    for got, stock, exact in zip(shared, plain(model), plain(copy.deepcopy(model).float()), strict=True):
        assert (got - exact).norm() < 1.5 * (stock - exact).norm()


def test_a_model_whose_head_is_offloaded_by_a_device_map_equals_its_plain_forward(tmp_path):
    from accelerate import dispatch_model

    placement = {"model": "cpu", "lm_head": "disk"}
    assert_equals_plain(dispatch_model(tiny_network(), placement, offload_dir=tmp_path), row_tokens=[7])


@given(
    st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=7), min_size=1, max_size=10),
    st.integers(1, 12),
)
def test_the_node_at_which_a_context_ends_sees_exactly_that_context(contexts, row_tokens):
    seen, found = np.empty((0, 2), dtype=int), {}
    for row in PrefixTree([np.array(context) for context in contexts]).rows(row_tokens):
        seen = np.concatenate([seen, np.stack([row.positions, row.tokens], axis=1)])
        for index, column in zip(row.contexts, row.columns, strict=True):
            found[index] = [tuple(node) for node in seen[row.visible[column]]]
        seen = seen[row.kept]
    assert found == {index: list(enumerate(context)) for index, context in enumerate(contexts)}
