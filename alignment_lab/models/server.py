"""Asking an OpenAI-compatible server for the next token, and saying what to do when it fails."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from json import JSONDecodeError
from typing import Any

import openai

from alignment_lab.errors import LabError
from alignment_lab.models.endpoint import KEY_VARIABLE, Endpoint
from alignment_lab.models.fast.architectures import UNLIMITED
from alignment_lab.models.replies import TopTokens
from alignment_lab.progress import say

RETRIES = 5
TIMEOUT_SECONDS, CONTACT_SECONDS = 120.0, 10.0
GREETING = "The capital of France is"

# llama.cpp lists any number of tokens, vLLM 20 unless it is started otherwise, and OpenAI 5.
_LIST_SIZES = (100, 20, 5)
# Some servers report probabilities after these filters, whose defaults they take from the model's files.
_NO_FILTERS = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_SEEDS = range(5)
_TOO_LONG = re.compile(r"context[ _](size|length|window)|too long|maximum model length|max_model_len", re.I)

Prompt = str | list[int]


class PromptTooLong(LabError):
    """The prompt does not fit in the server's context."""


class _Rejected(LabError):
    """The server does not accept a request's parameters."""


class Server:
    """One model of a server. Creating this checks that it answers with log-probabilities."""

    def __init__(self, endpoint: Endpoint, name: str) -> None:
        self.url, self.name, self._key = endpoint.url, name, endpoint.key()
        self._client = _client(endpoint, self._key)
        self.contexts = self._list_models()
        """The context length of each model that the server lists."""
        self.greeting = self._agree_on_parameters()
        """The reply to `GREETING`, by which other weights behind the same name are noticed."""
        if self.contexts and name not in self.contexts:
            say(f"Note: {self.url} accepts the name {name}, but lists only {', '.join(self.contexts)}.")

    @property
    def context(self) -> int:
        """The model's context length, if the server states it."""
        return self.contexts.get(self.name) or min(self.contexts.values(), default=UNLIMITED)

    def next_tokens(self, prompt: Prompt) -> TopTokens:
        """Ask for one token. The temperature is 1, since some servers report probabilities after it."""
        # llama.cpp leaves the log-probabilities out if it happens to sample half of a character.
        for seed in _SEEDS:
            reply = self._complete(prompt, max_tokens=1, temperature=1.0, logprobs=self.list_size, seed=seed)
            if tokens := TopTokens.read(reply, self.list_size):
                return tokens
        raise LabError(
            f"{self.url} gives no log-probabilities for {self.name}, so nothing can be measured. Use a "
            "server whose /completions returns `logprobs`, such as vLLM or llama.cpp's llama-server."
        )

    def greedy_text(self, prompt: Prompt, tokens: int) -> str:
        reply = self._complete(prompt, max_tokens=tokens, temperature=0.0)
        try:
            return str(reply["choices"][0]["text"])
        except (LookupError, TypeError):
            raise LabError(f"{self.url} replied without a completion. Check the server's log.") from None

    def _complete(self, prompt: Prompt, **parameters: Any) -> Any:
        unfiltered = {"top_p": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
        body = {"model": self.name, "prompt": prompt, **unfiltered, **self._extras, **parameters}
        reply = None
        with self._explained(), suppress(JSONDecodeError):
            # Not `completions.create`, which is deprecated and knows only one shape of reply.
            reply = self._client.post("/completions", body=body, cast_to=object)
        if not isinstance(reply, dict):
            raise LabError(f"{self.url} does not reply in JSON. Check that the URL ends in /v1.")
        return reply

    def _list_models(self) -> dict[str, int]:
        """Make first contact, with no retries, so that a server that is down is reported at once."""
        client = self._client.with_options(max_retries=0, timeout=CONTACT_SECONDS)
        try:
            listed: Any = client.get("/models", cast_to=object)
            return {str(model["id"]): _stated_context(model) for model in listed["data"]}
        except openai.APIConnectionError as error:
            raise LabError(
                f"{self.url} does not answer ({self._cause(error)}). Check that the server is running, and "
                "its address and port."
            ) from None
        except (openai.APIStatusError, LookupError, TypeError, ValueError, AttributeError):
            return {}  # The list is optional.

    def _agree_on_parameters(self) -> TopTokens:
        """Find the longest list of tokens that the server gives, and whether it knows the extra filters."""
        for extras, size in product((_NO_FILTERS, {}), _LIST_SIZES):
            self._extras, self.list_size = extras, size
            try:
                return self.next_tokens(GREETING)
            except _Rejected as error:
                rejection = error
        raise LabError(f"{rejection} Scoring needs /completions with `logprobs`, as vLLM and llama.cpp have.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn the client's errors into advice. They are not chained, as a server's may quote the key."""
        again = f"after {RETRIES} retries. Run the same command again: stored scores are kept."
        try:
            yield
        except openai.APIConnectionError as error:
            raise LabError(f"{self.url} does not answer ({self._cause(error)}) {again}") from None
        except openai.APIStatusError as error:
            status, cause = error.status_code, self._cause(error)
            said = f"{self.url} answers {status} ({cause})"
            if status in (401, 403):
                raise LabError(f"{said}. Put its key in the environment variable {KEY_VARIABLE}.") from None
            if status == 413 or (status in (400, 422) and _TOO_LONG.search(str(error.body))):
                raise PromptTooLong(f"{said}. Start the server with a longer context.") from None
            if status in (400, 422):
                raise _Rejected(f"{said}.") from None
            if status in (408, 409, 429) or status >= 500:
                raise LabError(f"{said} {again}") from None
            served = f" It serves {', '.join(self.contexts)}." if self.contexts else ""
            raise LabError(
                f"{said}. Check that the URL ends in /v1, and that --model is the served name.{served}"
            ) from None

    def _cause(self, error: openai.APIError) -> str:
        body = error.body
        cause = str(body.get("message", body) if isinstance(body, dict) else body or error.__cause__ or error)
        return " ".join((cause.replace(self._key, "***") if self._key else cause).split())[:200]


def _client(endpoint: Endpoint, key: str) -> openai.OpenAI:
    """Make a client that talks to this URL alone, and tells no other host about an OpenAI account."""
    custom = [line.partition(":")[0].strip() for line in os.getenv("OPENAI_CUSTOM_HEADERS", "").splitlines()]
    private = [] if endpoint.takes_openai_settings else ["OpenAI-Organization", "OpenAI-Project", *custom]
    headers: dict[str, Any] = {name: openai.Omit() for name in private if name}
    return openai.OpenAI(
        base_url=endpoint.url,
        api_key=key or "none",
        default_headers=headers | {"Authorization": f"Bearer {key or 'none'}"},
        max_retries=RETRIES,
        timeout=openai.Timeout(TIMEOUT_SECONDS, connect=CONTACT_SECONDS),
        http_client=openai.DefaultHttpxClient(follow_redirects=False, trust_env=not endpoint.is_loopback),
    )


def _stated_context(model: Any) -> int:
    """Read it as vLLM or llama.cpp states it."""
    return int(model.get("max_model_len") or (model.get("meta") or {}).get("n_ctx") or UNLIMITED)
