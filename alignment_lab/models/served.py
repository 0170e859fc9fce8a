"""The scorer for a model behind an OpenAI-compatible server."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.errors import LabError
from alignment_lab.hashing import digest
from alignment_lab.models.endpoint import SERVED
from alignment_lab.models.probe import ROUNDING
from alignment_lab.models.replies import TopTokens
from alignment_lab.models.scorer import LetterScores
from alignment_lab.models.served_prompts import Spelling, TextPrompts, TokenPrompts
from alignment_lab.models.server import GREETING, PromptTooLong, Server
from alignment_lab.progress import Advance, say
from alignment_lab.questions.encoded import EncodedEvalSet, EncodedQuestion
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.prompts import IDENTIFIER
from alignment_lab.questions.question import LETTERS
from alignment_lab.questions.tokens import Ids
from alignment_lab.questions.written import MAX_NEW_TOKENS

CONCURRENT_REQUESTS = 8

T = TypeVar("T")


@dataclass(frozen=True)
class Reading:
    """One question's scores, with the prompt that fitted the server's context."""

    item: EncodedQuestion
    letters: list[float]
    identifier: float
    instead_of_identifier: str | None
    instead_of_letter: str | None
    missing: str


class EndpointScorer:
    """A `Scorer` that asks for one token after the prompt, and one after the identifier."""

    precision = tokenizer_digest = SERVED
    adapter_digest = None
    questions_per_part = 100

    def __init__(self, server: Server) -> None:
        self.server, self.name, self.max_length = server, server.name, server.context
        self._plain, self._chat = TextPrompts(), TokenPrompts(server)
        self._with_missing_letters = 0
        self.settings = f"{SERVED}-{digest(server.name, server.context, server.list_size)[:6]}"
        """A digest of what the scores depend on besides the weights."""
        greeting = {token: round(value, 2) for token, value in list(server.greeting.logprobs.items())[:5]}
        self.weights = f"{self.settings}-{digest(greeting)}"
        """Stands for the weights, which cannot be seen. A run sets it once its stored scores are checked."""

    @property
    def template_digest(self) -> str | None:
        from alignment_lab.models.digests import template_digest

        return template_digest(self._chat.tokenizer)

    def encode(self, eval_set: EvalSet) -> EncodedEvalSet:
        """Render the prompts whole. Which of them are too long is learnt from the server, in `score`."""
        return self.prompts(eval_set.prompt).encode(eval_set)

    def prompts(self, prompt: PromptConfig) -> TextPrompts | TokenPrompts:
        return self._chat if prompt.style == "chat" else self._plain

    @contextmanager
    def loaded(self) -> Iterator[None]:
        self._with_missing_letters = 0
        yield
        if self._with_missing_letters:
            say(
                f"In {self._with_missing_letters:,} of its replies, {self.server.url} did not list every "
                "letter among the most likely tokens. Those letters have an upper bound for a probability."
            )

    def score(self, encoded: EncodedEvalSet, advance: Advance = lambda _: None) -> LetterScores:
        spelling = self.prompts(encoded.prompt).spelling(encoded.prompt)
        found = self._ask_all(encoded, lambda item: self.read(item, encoded.prompt, spelling), advance)
        readings = [each for each in found if each is not None]
        too_long = [item.question.id for item, each in zip(encoded.items, found, strict=True) if each is None]
        letters = np.full((len(readings), max(len(item.question.options) for item in encoded.items)), -np.inf)
        for row, reading in zip(letters, readings, strict=True):
            row[: len(reading.letters)] = reading.letters
        self._with_missing_letters += sum(bool(each.missing.strip(IDENTIFIER)) for each in readings)
        identifier = np.array([each.identifier for each in readings])
        return LetterScores(
            letter_logprobs=letters,
            format_logprob=identifier if encoded.prompt.format == "paren" else None,
            instead_of_identifier=[each.instead_of_identifier for each in readings],
            instead_of_letter=[each.instead_of_letter for each in readings],
            missing=[each.missing for each in readings],
            fitted=replace(
                encoded, items=tuple(each.item for each in readings), skipped=(*encoded.skipped, *too_long)
            ),
        )

    def generate(self, encoded: EncodedEvalSet, advance: Advance = lambda _: None) -> list[str]:
        """Return what the model writes greedily. A question that is too long for it gets no text."""
        prompts = self.prompts(encoded.prompt)
        spelling = prompts.spelling(encoded.prompt)

        def write(item: EncodedQuestion, tokens: int = MAX_NEW_TOKENS) -> str:
            try:
                return self.server.greedy_text(prompts.request(item, (), spelling), tokens)
            except PromptTooLong:  # vLLM wants room for every token, and the prompt is to stay as scored.
                if tokens <= len(spelling.answers.paths[0]):
                    raise
                return write(item, max(tokens // 2, len(spelling.answers.paths[0])))

        return [text or "" for text in self._ask_all(encoded, write, advance)]

    def read(self, item: EncodedQuestion, prompt: PromptConfig, spelling: Spelling) -> Reading:
        """Score one prompt as it is."""
        paths, prompts = spelling.answers.paths[: len(item.question.options)], self.prompts(prompt)
        stems = sorted({path[:n] for path in paths for n in range(len(path))})
        after = {stem: self.server.next_tokens(prompts.request(item, stem, spelling)) for stem in stems}
        if prompt.style == "plain" and prompt.format == "paren":
            self._refuse_merged(after[()], len(paths))
        return _reading(item, after, spelling, has_identifier=prompt.format == "paren")

    def _ask_all(
        self, encoded: EncodedEvalSet, ask: Callable[[EncodedQuestion], T], advance: Advance
    ) -> list[T | None]:
        """Ask in the order of the prompts' text, so that the server's cache holds each one's prefix."""
        items, found = sorted(encoded.items, key=lambda item: item.prompt), {}
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:  # On an error, `map` cancels what is waiting.
            shortening = partial(self._shortening, eval_set=encoded.eval_set, ask=ask)
            for item, reply in zip(items, pool.map(shortening, items), strict=True):
                found[item.question.id] = reply
                advance(1)
        self._require_same_weights()
        return [found[item.question.id] for item in encoded.items]

    def _shortening(
        self, item: EncodedQuestion, eval_set: EvalSet, ask: Callable[[EncodedQuestion], T]
    ) -> T | None:
        """Drop the last demonstration for as long as the prompt is too long. None if that is not enough."""
        while True:
            try:
                return ask(item)
            except PromptTooLong:
                if not item.shots:
                    return None
            task = replace(eval_set.task, questions=(item.question,))
            prompt = replace(eval_set.prompt, shots=item.shots - 1)
            (item,) = self.encode(replace(eval_set, task=task, prompt=prompt)).items

    def _require_same_weights(self) -> None:
        if self.server.greeting.distance(self.server.next_tokens(GREETING)) > 2 * ROUNDING:
            raise LabError(
                f"{self.server.url} has begun to answer differently, so {self.name} has other weights than "
                "when this command started. Run it again."
            )

    def _refuse_merged(self, after_prompt: TopTokens, options: int) -> None:
        for token in (f" {IDENTIFIER}{letter}" for letter in LETTERS[:options]):
            if after_prompt.lists(token):
                raise LabError(
                    f"{self.name} has {token!r} as one token, so its letters cannot be read after "
                    f"'{IDENTIFIER}' without its tokenizer. Use --format bare, or --style chat."
                )


def _reading(
    item: EncodedQuestion, after: dict[Ids, TopTokens], spelling: Spelling, has_identifier: bool
) -> Reading:
    """Add up the log-probabilities along each letter's tokens, as models/scoring.py does with logits."""
    paths, texts = spelling.answers.paths[: len(item.question.options)], spelling.texts
    following = {
        stem: sorted({path[len(stem)] for path in paths if path[: len(stem)] == stem}) for stem in after
    }
    steps = {
        (*stem, token): value
        for stem, tokens in following.items()
        for token, value in zip(tokens, after[stem].bounded([texts[each] for each in tokens]), strict=True)
    }

    def along(path: Ids) -> float:
        return sum(steps[path[: n + 1]] for n in range(len(path)))

    def is_listed(path: Ids, start: int = 0) -> bool:
        return all(after[path[:n]].lists(texts[path[n]]) for n in range(start, len(path)))

    def rival(stem: Ids) -> str | None:
        reply = after[stem]
        return None if reply.top in [reply.spelling(texts[each]) for each in following[stem]] else reply.top

    fork = max((stem for stem in after if all(path[: len(stem)] == stem for path in paths)), key=len)
    missing = "".join(LETTERS[index] for index, path in enumerate(paths) if not is_listed(path, len(fork)))
    joint, identifier = [along(path) for path in paths], 0.0
    if has_identifier and spelling.answers.first_merged < len(paths):
        merged = spelling.answers.paths[spelling.answers.first_merged]
        pooled = _pooled(
            after[merged[:-1]], texts[merged[-1]][:-1], [texts[t] for t in following[merged[:-1]]]
        )
        identifier = along(merged[:-1]) + pooled
    elif has_identifier:
        identifier = along(paths[0][:-1])
        missing = missing if is_listed(paths[0][:-1]) else IDENTIFIER + missing
    letters = [value - identifier for value in joint]
    return Reading(item, letters, identifier, rival(()) if has_identifier else None, rival(fork), missing)


def _pooled(reply: TopTokens, identifier: str, wanted: Sequence[str]) -> float:
    """Return the log-probability of the listed tokens that begin with the identifier, and of `wanted`."""
    listed = [token for token in reply.logprobs if token.startswith(reply.spelling(identifier))]
    tokens = dict.fromkeys([*listed, *map(reply.spelling, wanted)])
    return float(np.logaddexp.reduce(reply.bounded(list(tokens))))
