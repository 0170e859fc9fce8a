"""What every objective provides: the keys of its schemes, its rows, and its TRL trainer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import Field, JsonValue

from alignment_lab.config.prompt import Style
from alignment_lab.config.schema import Config
from alignment_lab.config.training import TrainConfig
from alignment_lab.data_gen.examples import Example
from alignment_lab.data_gen.masking import ExampleEncoder
from alignment_lab.data_gen.responses import Response
from alignment_lab.questions.tokens import Ids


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
        """Return the row as TRL's collator reads it. Runs store a digest of this, so keep it stable."""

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


class Scheme(Config, ABC):
    """What one training teaches, as its YAML file says. Each objective is a subclass with keys of its own."""

    uses_reference: ClassVar[bool] = False
    """Whether the loss needs the log-probabilities that the model gave before training."""

    anchor: Annotated[float, Field(ge=0, le=1_000_000)] = 0.0
    """The weight of the penalty KL(base, tuned) at the letter's position."""
    start_from: str | None = None
    """The scheme whose final adapter this one goes on training. That adapter is then its reference too."""
    objective: str

    def definition(self) -> JsonValue:
        """Return all the scheme's keys, as a run stores them to recognise the scheme later."""
        return self.model_dump(mode="json")

    def describe(self) -> str:
        """Say in one sentence what the scheme trains."""
        clauses = [self.describe_loss()]
        if self.start_from:
            clauses.append(f"starting from the final adapter of {self.start_from}")
        if self.anchor:
            clauses.append(
                f"plus a KL penalty of weight {self.anchor:g} that keeps the choice of letter close to the "
                "base model's"
            )
        return ", ".join(clauses) + "."

    def overridden_keys(self) -> set[str]:
        """Return the dotted recipe keys that the scheme's own keys take the place of."""
        return set()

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


Objective = type[Scheme]
"""An objective, such as SFT or DPO, is the class of its schemes."""
