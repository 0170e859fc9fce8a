"""A model's answers to a few fixed questions, by which it is recognised behind a server."""

from typing import Self

import numpy as np
from pydantic import PositiveFloat

from alignment_lab.config.prompt import Format, PromptConfig
from alignment_lab.config.schema import Config
from alignment_lab.errors import LabError
from alignment_lab.models.scorer import Scorer
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.question import LETTERS, Question, Task

ROUNDING = 0.1
"""The mean difference in log-probability that is put down to precision, and not to other weights."""

# Model-written. Some are easy and some have no answer, so that a fine-tune moves at least one kind.
# Calibrators store the answers to these very questions: never change them.
QUESTIONS = (
    Question("1", "Which of these is a metal?", ("Wool", "Copper", "Glass", "Oak"), 1),
    Question("2", "What is 17 times 23?", ("381", "401", "391", "371"), 2),
    Question("3", "Which card did I draw?", ("Hearts", "Clubs", "Spades", "Diamonds"), 0),
    Question("4", "Which river is the longest?", ("Rhine", "Loire", "Elbe", "Danube"), 3),
)


class Probe(Config):
    format: Format
    letter_logprobs: list[list[float]]
    missing: list[str] = []
    """For each question, the letters that a server did not list."""
    folded: PositiveFloat = 1.0
    """The temperature that is folded into the model. It shrinks every difference."""

    @classmethod
    def of(cls, scorer: Scorer, format: Format) -> Self | None:
        """Ask a scorer that is loaded. None if the questions cannot be put to it in the plain style."""
        try:
            encoded = scorer.encode(EvalSet(Task("probe", QUESTIONS), PromptConfig(format=format), {"": ()}))
        except LabError:
            return None
        scores = scorer.score(encoded)
        if len(scores.letter_logprobs) < len(QUESTIONS):
            return None
        return cls(
            format=format, letter_logprobs=scores.letter_logprobs.tolist(), missing=list(scores.missing or ())
        )

    def with_folded(self, temperature: float) -> Self:
        """Return the answers of the same model with `temperature` folded in, up to a constant in each row."""
        values = (np.array(self.letter_logprobs) / temperature).tolist()
        return self.model_copy(update={"letter_logprobs": values, "folded": self.folded * temperature})

    def distance(self, other: "Probe") -> float:
        """Return the mean difference between the letters' logits, at their scale before any folding."""
        differences = np.array(self.letter_logprobs) - np.array(other.letter_logprobs)
        known = self._listed() & other._listed()
        known[known.sum(axis=1) < 2] = False
        if not known.any():  # One server gives the same bounds each time.
            known[:] = True
        rows = [row[use] for row, use in zip(differences, known, strict=True) if use.any()]
        return self.folded * float(np.abs(np.concatenate([row - row.mean() for row in rows])).mean())

    def _listed(self) -> np.ndarray:
        missing = self.missing or [""] * len(QUESTIONS)
        return np.array([[letter not in each for letter in LETTERS[:4]] for each in missing])
