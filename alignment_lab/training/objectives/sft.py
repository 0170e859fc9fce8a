"""Supervised fine-tuning: one response, with the loss on chosen parts of it."""

from dataclasses import dataclass
from typing import Literal

from alignment_lab.config.prompt import Style
from alignment_lab.config.schema import Config
from alignment_lab.config.training import TrainConfig
from alignment_lab.data_gen.examples import Example
from alignment_lab.data_gen.masking import IGNORED, ExampleEncoder
from alignment_lab.data_gen.responses import Span, TextColumn
from alignment_lab.errors import LabError
from alignment_lab.questions.tokens import Ids
from alignment_lab.training.objectives.base import MarkedResponse, SpanScheme, TextRow, TokenRow, TrlTrainer


@dataclass(frozen=True)
class SftText(TextRow):
    completion: TextColumn
    trained_spans: list[Span]


@dataclass(frozen=True, slots=True)
class SftRow(TokenRow):
    response: Ids
    trained: tuple[bool, ...]

    def responses(self) -> list[MarkedResponse]:
        return [MarkedResponse(self.response, self.trained)]

    def columns(self) -> dict[str, list[int]]:
        marked = zip(self.response, self.trained, strict=True)
        labels = [token if trained else IGNORED for token, trained in marked]
        return {
            "prompt_ids": list(self.prompt),
            "input_ids": [*self.prompt, *self.response],
            "labels": [IGNORED] * len(self.prompt) + labels,
        }


class SftLoss(Config):
    """Options of TRL's SFTConfig."""

    loss_type: Literal["nll", "dft"] = "nll"


class SftScheme(SpanScheme):
    """`spans` are the parts of the response that carry loss."""

    loss: SftLoss = SftLoss()

    def check(self, name: str, train: TrainConfig) -> None:
        if train.sft.label_smoothing and self.loss.loss_type != "nll":
            raise LabError(
                f"train.sft.label_smoothing has no effect on the loss {self.loss.loss_type} of {name}. "
                "Remove it, or use the loss nll."
            )

    def describe_loss(self) -> str:
        method = "Supervised fine-tuning" + (" (dft loss)" if self.loss.loss_type == "dft" else "")
        parts = self.describe_spans()
        return f"{method} on the response {self.response.describe()}, where the loss covers {parts}"

    def text_rows(self, example: Example, style: Style) -> list[SftText]:
        return [SftText(self.response.column(example, style), self.column_spans(style))]

    def token_rows(self, name: str, encoder: ExampleEncoder) -> list[SftRow]:
        masks = encoder.loss_masks(name, self.response, self.trained_spans())
        return [
            SftRow(exchange.prompt, exchange.response, mask)
            for exchange, mask in zip(encoder.exchanges(self.response), masks, strict=True)
        ]

    def trl_trainer(self, train: TrainConfig) -> TrlTrainer:
        from trl import SFTConfig, SFTTrainer

        options = {"max_length": None, **self.loss.model_dump(exclude_none=True)}
        return TrlTrainer(
            SFTTrainer,
            SFTConfig,
            options,
            loss_is_share_of_step=True,
            label_smoothing=train.sft.label_smoothing,
        )
