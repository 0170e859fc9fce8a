"""Reading the most likely next tokens from a server's reply, in either of the two shapes in use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import exp, inf, isnan, log, nextafter
from typing import Any

# Some servers give a token as its vocabulary spells it.
_SPELLINGS = str.maketrans({"Ġ": " ", "▁": " ", "Ċ": "\n"})
_ROUNDING = 1e-6  # of a sum of fp32 probabilities
_LOWEST = -9999.0  # OpenAI and vLLM write this for a probability of zero


def token_text(token: str) -> str:
    return token.translate(_SPELLINGS)


@dataclass(frozen=True)
class TopTokens:
    """The tokens that a server lists as the most likely to come next."""

    logprobs: dict[str, float]
    """By each token's text, the most likely first."""
    cutoff: float
    """No token that is missing from the list has a higher log-probability than this."""

    @classmethod
    def read(cls, reply: Any, asked: int) -> "TopTokens | None":
        """Read a completion for which `asked` tokens were requested. None if it has no log-probabilities."""
        try:
            sampled, listed = _listed(reply["choices"][0]["logprobs"])
            ranked = sorted(
                ((token_text(token), float(value)) for token, value in listed), key=lambda p: -p[1]
            )
        except (LookupError, TypeError, ValueError, AttributeError):
            return None
        ranked = [(token, value) for token, value in ranked if isnan(value) or value > _LOWEST]
        if not ranked or not all(value <= _ROUNDING for _, value in ranked):
            return None
        logprobs: dict[str, float] = {}
        for token, value in ranked:  # A byte token can have the text of an ordinary one, and is less likely.
            logprobs.setdefault(token, value)
        # vLLM adds the sampled token to the list, however unlikely it is.
        is_added = len(ranked) not in (1, asked) and ranked[-1][0] == token_text(sampled)
        return cls(logprobs, ranked[-2 if is_added else -1][1])

    @property
    def top(self) -> str:
        return next(iter(self.logprobs))

    @property
    def has_spaces(self) -> bool:
        """False on a server that decodes each token alone, since SentencePiece then drops a leading space."""
        return any(token.startswith(" ") for token in self.logprobs)

    def spelling(self, token: str) -> str:
        """Return the text under which this reply would list `token`."""
        return token if self.has_spaces else token.removeprefix(" ")

    def lists(self, token: str) -> bool:
        return self.spelling(token) in self.logprobs

    def bounded(self, tokens: Sequence[str]) -> list[float]:
        """Return each token's log-probability. Those not listed share the most that they can have."""
        missing = sum(not self.lists(token) for token in tokens)
        rest = max(1 - sum(map(exp, self.logprobs.values())), _ROUNDING)
        # Just under the cutoff, so that a missing letter never ties with a listed one.
        bound = min(nextafter(self.cutoff, -inf), log(rest / max(missing, 1)))
        return [self.logprobs.get(self.spelling(token), bound) for token in tokens]

    def distance(self, other: "TopTokens") -> float:
        """Return the mean difference in log-probability over this reply's five most likely tokens."""
        tokens = list(self.logprobs)[:5]
        return sum(abs(self.logprobs[token] - other.bounded([token])[0]) for token in tokens) / len(tokens)


def _listed(logprobs: Any) -> tuple[str, Iterable[tuple[str, float]]]:
    """Return the sampled token and the listed ones: llama.cpp has the chat shape, and vLLM the legacy one."""
    if content := logprobs.get("content"):
        listed = [(each["token"], each["logprob"]) for each in content[0]["top_logprobs"]]
        return content[0].get("token", ""), [pair for pair in listed if pair[1] is not None]
    return (logprobs.get("tokens") or [""])[0], logprobs["top_logprobs"][0].items()
