"""How much of a served model's result rests on bounds, because its server listed too few tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np

from alignment_lab.eval.predictions import Predictions
from alignment_lab.eval.scores import renormalize
from alignment_lab.questions.prompts import IDENTIFIER
from alignment_lab.questions.question import LETTERS


@dataclass(frozen=True)
class Unlisted:
    n_missing_letters: int
    """How many questions had a letter that the server did not list."""
    missing_letters_bound: float
    """The most that such letters hold of any one question's renormalised probability."""
    n_missing_identifier: int

    @classmethod
    def of(cls, predictions: Predictions) -> Self | None:
        """None for local weights, which give every token's probability."""
        if "missing" not in predictions.table.column_names:
            return None
        missing, probs = predictions.table["missing"].to_pylist(), renormalize(predictions.letter_logprobs)[0]
        is_bound = np.array([[letter in each for letter in LETTERS[: probs.shape[1]]] for each in missing])
        return cls(
            int(is_bound.any(axis=1).sum()),
            float((probs * is_bound).sum(axis=1).max()),
            sum(IDENTIFIER in each for each in missing),
        )

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self | None:
        return cls(*(row[field.name] for field in fields(cls))) if "n_missing_letters" in row else None

    def row_keys(self) -> dict[str, Any]:
        return asdict(self)

    def cautions(self) -> Iterator[str]:
        if self.n_missing_letters:
            yield (
                f"in {self.n_missing_letters:,} questions the server did not list every letter. A missing "
                "letter is given its upper bound, which is up to "
                f"{self.missing_letters_bound:.2g} of a question's probability, so NLL may be too low. "
                "Let the server list more tokens (vLLM: --max-logprobs 100)."
            )
        if self.n_missing_identifier:
            yield (
                f"in {self.n_missing_identifier:,} questions the server did not list '{IDENTIFIER}', so the "
                "format probability is an upper bound."
            )
