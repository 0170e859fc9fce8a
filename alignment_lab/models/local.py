"""The scorer for weights that run in this process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from transformers import PreTrainedModel

from alignment_lab.models.adapters import adapter_digest
from alignment_lab.models.generation import generate
from alignment_lab.models.loading import Model
from alignment_lab.models.scorer import LetterScores
from alignment_lab.models.scoring import score
from alignment_lab.progress import Advance
from alignment_lab.questions.encoded import EncodedEvalSet, encode_eval_set
from alignment_lab.questions.eval_sets import EvalSet

T = TypeVar("T")

# Questions between saves. Each part computes its subject's demonstrations again.
_CPU_PART, _ACCELERATOR_PART = 200, 512


class LocalScorer:
    """A `Scorer` for a model and one adapter. Scorers of one model share its weights, one at a time."""

    def __init__(self, model: Model, adapter: Path | None = None, scale: float = 1.0) -> None:
        self.model, self.adapter, self.scale = model, adapter, scale
        self._module: PreTrainedModel | None = None

    @property
    def name(self) -> str:
        return self.model.name

    @cached_property
    def weights(self) -> str:
        return self.model.weights

    @property
    def precision(self) -> str:
        return str(self.model.precision)

    @cached_property
    def adapter_digest(self) -> str | None:
        whole = adapter_digest(self.adapter) if self.adapter else None
        return whole if self.scale == 1 else f"{whole} at scale {self.scale}"

    @property
    def tokenizer_digest(self) -> str:
        return self.model.tokenizer_digest

    @property
    def template_digest(self) -> str | None:
        return self.model.template_digest

    @property
    def max_length(self) -> int:
        return self.model.max_length

    @property
    def questions_per_part(self) -> int:
        return _CPU_PART if self.model.device == "cpu" else _ACCELERATOR_PART

    def encode(self, eval_set: EvalSet) -> EncodedEvalSet:
        return encode_eval_set(eval_set, self.model.tokenizer, self.max_length)

    @contextmanager
    def loaded(self) -> Iterator[None]:
        with self.model.for_scoring(self.adapter, self.scale) as self._module:
            try:
                yield
            finally:
                self._module = None

    def score(self, encoded: EncodedEvalSet, advance: Advance = lambda _: None) -> LetterScores:
        return self._within_memory(
            lambda module, budget, report: score(module, self.model.tokenizer, encoded, budget, report),
            advance,
        )

    def generate(self, encoded: EncodedEvalSet, advance: Advance = lambda _: None) -> list[str]:
        return self._within_memory(
            lambda module, budget, report: generate(
                module, self.model.tokenizer, encoded, self.max_length, budget, report
            ),
            advance,
        )

    def _within_memory(self, work: Callable[[PreTrainedModel, int, Advance], T], advance: Advance) -> T:
        """Do `work`, starting again with fewer tokens a pass whenever memory runs out."""
        module, budget = self._module, self.model.budget
        if module is None:
            raise RuntimeError("Call score() and generate() inside 'with scorer.loaded():'.")
        done = reported = 0.0

        def report(questions: float) -> None:
            """Count a question only once, even if it is scored again."""
            nonlocal done, reported
            done += questions
            advance(max(done - reported, 0))
            reported = max(done, reported)

        def attempt() -> T:
            nonlocal done
            done = 0.0
            return work(module, budget.tokens, report)

        return budget.fit(attempt)
