"""What every objective provides: the keys of its schemes, its rows, and its TRL trainer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, JsonValue, model_validator

from alignment_lab.config.prompt import Style
from alignment_lab.config.schema import Config, Several
from alignment_lab.config.training import TrainConfig
from alignment_lab.data_gen.examples import Example
from alignment_lab.data_gen.masking import ExampleEncoder
from alignment_lab.data_gen.responses import Response, Span, SpanName
from alignment_lab.questions.tokens import Ids

_SPAN_IN_WORDS = {
    "lead": "the words before the answer",
    "identifier": "the opening bracket",
    "letter": "the letter",
    "rest": "the text after the letter",
}


@dataclass(frozen=True, slots=True)
class MarkedResponse:
    """The tokens of one response, and for each whether it carries loss."""

    ids: Ids
    trained: tuple[bool, ...]
    role: str = ""
    """What tells it from the row's other responses, such as "chosen"."""


@dataclass(frozen=True, slots=True)
class TokenRow(ABC):
    """One example as an objective trains on it."""

    prompt: Ids

    @abstractmethod
    def responses(self) -> list[MarkedResponse]:
        """Return the responses that follow the prompt."""

    @abstractmethod
    def columns(self) -> dict[str, list[int]]:
        """Return the row's tokens by name. Runs store a digest of this, so keep it stable."""

    def trl_rows(self) -> Sequence[Mapping[str, object]]:
        """Return what TRL's collator reads. Every example of an objective must give equally many rows."""
        return [self.columns()]

    def sequences(self) -> list[Ids]:
        """Return each whole sequence that the model reads."""
        return [self.prompt + response.ids for response in self.responses()]


@dataclass(frozen=True)
class TextRow:
    """One line of a data file, apart from its prompt. An objective adds a field for each column."""


@dataclass(frozen=True)
class TrlTrainer:
    """Which of TRL's trainers an objective uses, and how."""

    trainer_class: type
    config_class: type
    options: dict[str, Any]
    """Arguments of `config_class`, besides those that all objectives share."""
    loss_is_share_of_step: bool
    """Whether `compute_loss` has already divided by the accumulation steps. If not, the Trainer does."""
    patch: type | None = None
    """A subclass of `trl_patch.TrainerPatch`, if the trainer needs more changes than all others do."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Arguments of `trainer_class`, besides those that all objectives share."""
    copies: int = 1
    """How many times a batch holds each row."""
    temperature: float = 1.0
    label_smoothing: float = 0.0


class Scheme(Config, ABC):
    """What one training teaches, as its YAML file says. Each objective is a subclass with keys of its own."""

    uses_reference: ClassVar[bool] = False
    """Whether the loss needs the log-probabilities that the model gave before training."""

    anchor: Annotated[float, Field(ge=0, le=1_000_000)] = 0.0
    """The weight of the penalty KL(base, tuned) at the letter's position."""
    anchor_task: Annotated[str, Field(min_length=1)] | None = None
    """The task or file on whose questions the anchor applies. By default it applies on the trained ones."""
    start_from: str | None = None
    """The scheme whose final adapter this one goes on training. That adapter is then its reference too."""
    objective: str

    @model_validator(mode="after")
    def _check_anchor(self) -> Self:
        if self.anchor_task and not self.anchor:
            raise ValueError(
                "anchor_task has no effect without an anchor. Give its weight, as in 'anchor: 1'."
            )
        return self

    def definition(self) -> JsonValue:
        """Return all the scheme's keys, as a run stores them to recognise the scheme later."""
        return self.model_dump(mode="json", exclude=None if self.anchor_task else {"anchor_task"})

    def describe(self) -> str:
        """Say in one sentence what the scheme trains."""
        clauses = [self.describe_loss()]
        if self.start_from:
            clauses.append(f"starting from the final adapter of {self.start_from}")
        if self.anchor:
            clauses.append(
                f"plus a KL penalty of weight {self.anchor:g} that keeps the choice of letter close to the "
                "base model's" + (f" on the questions of {self.anchor_task}" if self.anchor_task else "")
            )
        return ", ".join(clauses) + "."

    def overridden_keys(self) -> set[str]:
        """Return the dotted recipe keys that the scheme's own keys take the place of."""
        return set()

    def check(self, name: str, train: TrainConfig) -> None:
        """Refuse recipe keys that this scheme cannot follow. `name` is the scheme's, for messages."""

    def stopping_loss(self, log: Mapping[str, float]) -> float:
        """Return the number from a step's log that `train.stop_loss` is compared with."""
        return log["loss"]

    @abstractmethod
    def describe_loss(self) -> str:
        """Say what the loss rewards, as the start of a sentence."""

    @abstractmethod
    def anchored_response(self) -> Response:
        """Return the response at whose letter the anchor applies."""

    @abstractmethod
    def text_rows(self, example: Example, style: Style) -> Sequence[TextRow]:
        """Return an example's lines in a data file. They may depend on its letters, but not on its text."""

    @abstractmethod
    def token_rows(self, name: str, encoder: ExampleEncoder) -> Sequence[TokenRow]:
        """Return one row for each of the encoder's examples. `name` is the scheme's, for messages."""

    @abstractmethod
    def trl_trainer(self, train: TrainConfig) -> TrlTrainer:
        """Choose TRL's trainer and its options. Import TRL inside this method: it takes seconds."""


class SpanScheme(Scheme):
    """A scheme with one response, of which only some parts are trained."""

    response: Response
    spans: Annotated[Several[SpanName], Field(min_length=1)]

    @model_validator(mode="after")
    def _check_spans(self) -> Self:
        if absent := set(self.spans) - {span.name for span in self.response.spans()}:
            raise ValueError(f"'{self.response.format}' has no {min(absent)}. Take it out of spans.")
        return self

    def trained_spans(self) -> list[Span]:
        """Return the parts of the response that are trained."""
        return [span for span in self.response.spans() if span.name in self.spans]

    def column_spans(self, style: Style) -> list[Span]:
        """Return where those parts lie in the response as a data file holds it."""
        space = 1 if style == "plain" else 0  # it opens the completion, and belongs to the first span
        return [
            Span(span.name, span.start + space if span.start else 0, span.end + space)
            for span in self.trained_spans()
        ]

    def describe_spans(self) -> str:
        """Return a phrase such as "the opening bracket and the letter"."""
        return " and ".join(_SPAN_IN_WORDS[span.name] for span in self.trained_spans())

    def anchored_response(self) -> Response:
        return self.response


Objective = type[Scheme]
"""An objective, such as SFT or DPO, is the class of its schemes."""
