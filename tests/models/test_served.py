"""The endpoint scorer against local scores, on a stand-in server that runs a plain forward pass."""

import socket
import time
from math import exp, log

import numpy as np
import pytest
from model_server import answering_model, serving
from scorers import QUESTIONS, eval_set, on_cpu
from transformers import AutoTokenizer

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.errors import LabError
from alignment_lab.models import server as server_module
from alignment_lab.models.endpoint import KEY_VARIABLE, Endpoint
from alignment_lab.models.local import LocalScorer
from alignment_lab.models.replies import TopTokens
from alignment_lab.models.served import EndpointScorer
from alignment_lab.models.server import Server
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.question import Question, Task

KEY = "sk-a-key-that-is-secret"


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in (KEY_VARIABLE, "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def model(tmp_path_factory, byte_level):
    return answering_model(tmp_path_factory.mktemp("answering"), byte_level)


def connected(server):
    return EndpointScorer(Server(Endpoint.checked(server.url), server.name))


def scores(scorer, questions):
    with scorer.loaded():
        return scorer.score(scorer.encode(questions))


@pytest.mark.slow
def test_served_scores_equal_local_ones_with_every_tokenizer_format_and_style(tokenizer, tmp_path):
    """In Llama-3's chat, `(A` is one token. The other two tokenizers differ in their BOS and their spaces."""
    folder = answering_model(tmp_path, tokenizer)
    local = LocalScorer(on_cpu(folder))
    with serving(folder, name=str(folder)) as server:
        scorer = connected(server)
        for format, style in [(f, s) for f in ("paren", "bare") for s in ("plain", "chat")]:
            served, expected = (
                scores(each, eval_set(format=format, style=style)) for each in (scorer, local)
            )
            assert served.missing == ["", ""]
            # With merged tokens, the identifier's probability is summed over the listed ones alone.
            np.testing.assert_allclose(served.letter_logprobs, expected.letter_logprobs, atol=2e-3)
            if format == "paren":
                np.testing.assert_allclose(served.format_logprob, expected.format_logprob, atol=2e-3)
            for name in ("instead_of_letter", "instead_of_identifier"):
                assert [each is None for each in getattr(served, name)] == [
                    each is None for each in getattr(expected, name)
                ]


@pytest.mark.parametrize("shape", ["legacy", "chat"])
def test_two_unfiltered_tokens_are_asked_for_and_both_shapes_are_read(model, shape):
    with serving(model, shape=shape) as server:
        served = scores(connected(server), eval_set())
    expected = scores(LocalScorer(on_cpu(model)), eval_set())
    np.testing.assert_allclose(served.letter_logprobs, expected.letter_logprobs, atol=1e-4)
    assert [prompt.rpartition("\n")[2] for prompt in server.questions_asked("star")] == [
        "Answer:",
        "Answer: (",
    ]
    wanted = {"max_tokens": 1, "temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "logprobs": 20}
    assert server.requests[-1].items() >= wanted.items()
    assert not {"echo", "prompt_logprobs", "logit_bias"} & set(server.requests[-1])


def legacy(listed, sampled="A", asked=3):
    logprobs = {"tokens": [sampled], "top_logprobs": [{token: log(p) for token, p in listed.items()}]}
    return TopTokens.read({"choices": [{"logprobs": logprobs}]}, asked)


def test_a_missing_letter_gets_the_lower_of_the_last_listed_probability_and_its_share_of_the_rest():
    assert np.exp(legacy({"A": 0.5, " B": 0.2, "x": 0.1}).bounded("AB")) == pytest.approx([0.5, 0.1])
    assert np.exp(legacy({"A": 0.6, " B": 0.2, "x": 0.16}).bounded("ABC")) == pytest.approx([0.6, 0.02, 0.02])
    assert legacy({"A": 1.0}).bounded("AB")[1] == pytest.approx(log(1e-6))
    first, second = legacy({" x": 0.2, "y": 0.2, "B": 0.1}).bounded("AB")
    assert first < second


def test_the_sampled_token_that_vllm_adds_does_not_lower_the_bound():
    reply = legacy({"rare": 1e-9, "A": 0.5, " x": 0.2, "y": 0.1}, sampled="rare")
    assert exp(reply.bounded("B")[0]) == pytest.approx(0.1)


def test_tokens_are_found_however_the_server_spells_their_space():
    for token in (" (", "Ġ(", "▁(", "("):
        assert legacy({token: 0.5, "x": 0.1}).bounded([" ("]) == [log(0.5)]
    assert not legacy({"(": 0.5, " x": 0.1}).lists(" (")


@pytest.mark.parametrize(
    "logprobs", [None, {}, {"content": []}, {"top_logprobs": [{}]}, {"top_logprobs": [{"A": 3}]}]
)
def test_a_reply_without_log_probabilities_is_not_read_as_any(logprobs):
    assert TopTokens.read({"choices": [{"logprobs": logprobs}]}, 20) is None


def test_long_prompts_lose_demonstrations_or_are_skipped_as_they_are_locally(model):
    questions = tuple(Question(str(n), "Which? " + "word " * n, ("a", "b"), 0) for n in (0, 30, 45, 400))
    few_shot = EvalSet(Task("t", questions), PromptConfig(shots=2), {"": QUESTIONS})
    local = LocalScorer(on_cpu(model, max_length=140))
    encoded, expected = local.encode(few_shot), scores(local, few_shot)
    with serving(model, context=141) as server:
        served = scores(connected(server), few_shot)
    assert len({item.shots for item in encoded.items}) > 1
    assert [item.prompt for item in served.fitted.items] == [item.prompt for item in encoded.items]
    assert served.fitted.skipped == encoded.skipped == ("400",)
    np.testing.assert_allclose(served.letter_logprobs, expected.letter_logprobs, atol=1e-4)


def test_prompts_that_share_a_prefix_are_asked_together(model):
    questions = [Question(str(n), f"Is it {n}?", ("a", "b"), 0, "xy"[n % 2]) for n in range(60)]
    with serving(model) as server:
        scores(connected(server), EvalSet(Task("t", tuple(questions)), PromptConfig(), {"x": (), "y": ()}))
    is_y = ["about y" in prompt for prompt in server.questions_asked("Is it")]
    assert not any(is_y[:30]) and all(is_y[-30:])


def test_a_tokenizer_that_merges_the_identifier_in_the_plain_style_is_refused(model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens([" (A"])
    with (
        serving(answering_model(tmp_path, tokenizer)) as server,
        pytest.raises(LabError, match="--format bare"),
    ):
        scores(connected(server), eval_set())


def test_the_chat_style_refuses_a_tokenizer_that_is_not_the_servers(model, sentencepiece, tmp_path):
    with (
        serving(answering_model(tmp_path, sentencepiece), name=str(model)) as server,
        pytest.raises(LabError, match=r"does not encode text as .* --style plain"),
    ):
        scores(connected(server), eval_set(style="chat"))


def test_429s_and_500s_are_retried_but_not_for_ever(model):
    with serving(model, failures=[429, 500, 503]) as server:
        scorer = connected(server)
        first = scores(scorer, eval_set())
        server.failures = [429, 500, 429, 502]
        np.testing.assert_array_equal(scores(scorer, eval_set()).letter_logprobs, first.letter_logprobs)
        server.requests.clear()
        server.fails_after = 0
        with pytest.raises(LabError, match=r"answers 500 \(The engine died.\) after 5 retries"):
            scores(scorer, eval_set(QUESTIONS[:1]))
        assert len(server.requests) == 6


def test_a_server_that_is_down_or_silent_is_reported_at_once(monkeypatch):
    monkeypatch.setattr(server_module, "CONTACT_SECONDS", 0.1)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        for _ in ("refuses connections", "accepts them and says nothing"):
            start = time.monotonic()
            with pytest.raises(LabError, match=r"does not answer .* Check that the server is running"):
                Server(Endpoint(f"http://127.0.0.1:{ours.getsockname()[1]}/v1"), "any")
            assert time.monotonic() - start < 5
            ours.listen()


def test_no_log_probabilities_a_wrong_name_and_a_wrong_path_are_explained(model):
    with serving(model, shape="none") as server:
        with pytest.raises(LabError, match="gives no log-probabilities"):
            connected(server)
        with pytest.raises(LabError, match=r"404 .* It serves served\."):
            Server(Endpoint(server.url), "other")
        with pytest.raises(LabError, match="ends in /v1"):
            Server(Endpoint(server.url.removesuffix("/v1")), "served")


def test_weights_that_change_during_a_job_stop_it(model, byte_level, tmp_path):
    with serving(model) as server:
        scorer = connected(server)
        server.load(answering_model(tmp_path, byte_level, seed=1))
        with pytest.raises(LabError, match="has begun to answer differently"):
            scores(scorer, eval_set())


def test_a_wrong_key_is_not_repeated_even_if_the_server_quotes_it(model, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with serving(model, key="another") as server, pytest.raises(LabError, match=KEY_VARIABLE) as refusal:
        connected(server)
    assert KEY not in str(refusal.value) and refusal.value.__suppress_context__


def test_openais_key_goes_only_where_it_is_meant_to(monkeypatch):
    """Only the choice of key is tested. Nothing is sent."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    urls = [
        "https://api.openai.com/v1",
        "http://localhost:1/v1",
        "http://api.openai.com/v1",
        "http://gpu.invalid/v1",
    ]
    assert [Endpoint(url).key() for url in urls] == [KEY, KEY, "", ""]
    monkeypatch.setenv("OPENAI_BASE_URL", urls[3])
    assert Endpoint(urls[3]).key() == KEY
    monkeypatch.setenv(KEY_VARIABLE, "ours")
    assert {Endpoint(url).key() for url in urls} == {"ours"}


@pytest.mark.parametrize(
    "url",
    [
        "http://me:{}@host/v1",
        "http://host/v1?key={}",
        "http://host/{}/v1",
        "{}",
        "",
        "host:8080",
        "http://host:x",
    ],
)
def test_a_url_with_a_key_or_no_url_is_refused_without_being_repeated(url, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with pytest.raises(LabError, match="--endpoint") as refusal:
        Endpoint.checked(url.format(KEY))
    assert KEY not in str(refusal.value)
