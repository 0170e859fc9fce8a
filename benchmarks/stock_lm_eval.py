"""lm-eval's scores for our prompts: the peer in the benchmark, and a reference in the tests."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM


def lm_eval_logprobs(
    network: Any, tokenizer: Any, pairs: Sequence[tuple[str, str]], batch_size: int = 1
) -> list[float]:
    """Of each continuation after its context. One-token continuations of one context share a forward pass."""
    peer = HFLM(pretrained=network, tokenizer=tokenizer, batch_size=batch_size)
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    return [logprob for logprob, _ in peer.loglikelihood(requests, disable_tqdm=True)]


def lm_eval_letters(network: Any, tokenizer: Any, prompts: Sequence[str], batch_size: int) -> list[float]:
    """Four to a prompt. The identifier is not asked for, since it would cost lm-eval a second pass."""
    pairs = [(f"{prompt} (", letter) for prompt in prompts for letter in "ABCD"]
    return lm_eval_logprobs(network, tokenizer, pairs, batch_size)
