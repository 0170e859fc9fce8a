"""What evaluation needs from a model, wherever it runs. Importing this does not import torch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from alignment_lab.progress import Advance
from alignment_lab.questions.encoded import EncodedEvalSet
from alignment_lab.questions.eval_sets import EvalSet

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class LetterScores:
    """A model's log-probabilities for N questions, in the order of the encoded eval set."""

    letter_logprobs: Floats
    """(N, K), not renormalised, with -inf where a question has fewer than K options."""
    format_logprob: Floats | None
    """(N,), of the identifier. None in the bare format, which has no identifier."""
    instead_of_identifier: Sequence[str | None]
    """The most likely token where the identifier belongs, or None if that is the identifier."""
    instead_of_letter: Sequence[str | None]
    """The most likely token where the letter belongs, or None if that is one of the letters."""
    missing: Sequence[str] | None = None
    """From a server: each question's letters, and `(`, that it did not list. They hold upper bounds."""
    fitted: EncodedEvalSet | None = None
    """From a server, which finds out only now what fits its context: the N prompts that were scored."""


class Scorer(Protocol):
    """One model, with or without an adapter, that scores the letters of multiple-choice questions."""

    @property
    def name(self) -> str: ...

    @property
    def weights(self) -> str:
        """A commit or a digest that changes whenever the weights do."""

    @property
    def precision(self) -> str: ...

    @property
    def adapter_digest(self) -> str | None: ...

    @property
    def tokenizer_digest(self) -> str: ...

    @property
    def template_digest(self) -> str | None:
        """A digest of the chat template, or None if the model has none."""

    @property
    def max_length(self) -> int:
        """The most tokens that a prompt and its answer may have."""

    @property
    def questions_per_part(self) -> int:
        """How many questions to score between saves."""

    def encode(self, eval_set: EvalSet) -> EncodedEvalSet:
        """Render and encode the prompts. This loads no weights."""

    def loaded(self) -> AbstractContextManager[None]:
        """Load the weights and attach the adapter. Call `score` and `generate` inside this context."""

    def score(self, encoded: EncodedEvalSet, advance: Advance = ...) -> LetterScores:
        """Score every question, and call `advance` with each further number of questions done."""

    def generate(self, encoded: EncodedEvalSet, advance: Advance = ...) -> list[str]:
        """Return what the model writes greedily after each prompt, in at most `MAX_NEW_TOKENS` tokens.

        It may stop once `questions.written.is_settled` says that the answer cannot change.
        """
