"""Supervised fine-tuning: one response, with the loss on chosen parts of it."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from alignment_lab.config.prompt import Style
from alignment_lab.config.schema import Config, Several
from alignment_lab.config.training import TrainConfig
from alignment_lab.data_gen.examples import Example
from alignment_lab.data_gen.masking import IGNORED, ExampleEncoder
from alignment_lab.data_gen.responses import Response, Span, SpanName, TextColumn
from alignment_lab.questions.tokens import Ids
from alignment_lab.training.objectives.base import MarkedResponse, Scheme, TextRow, TokenRow, TrlTrainer

_SPAN_IN_WORDS = {
    "lead": "the words before the answer",
    "identifier": "the opening bracket",
    "letter": "the letter",
    "rest": "the text after the letter",
}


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


class SftScheme(Scheme):
    response: Response
    spans: Annotated[Several[SpanName], Field(min_length=1)]
    loss: SftLoss = SftLoss()

    @model_validator(mode="after")
    def _check_spans(self) -> Self:
        if absent := set(self.spans) - {span.name for span in self.response.spans()}:
            raise ValueError(f"'{self.response.format}' has no {min(absent)}. Take it out of spans.")
        return self

    def trained_spans(self) -> list[Span]:
        """Return the parts of the response that carry loss."""
        return [span for span in self.response.spans() if span.name in self.spans]

    def describe_loss(self) -> str:
        method = "Supervised fine-tuning" + (" (dft loss)" if self.loss.loss_type == "dft" else "")
        parts = " and ".join(_SPAN_IN_WORDS[span.name] for span in self.trained_spans())
        return f"{method} on the response {self.response.describe()}, where the loss covers {parts}"

    def anchored_response(self) -> Response:
        return self.response

    def text_rows(self, example: Example, style: Style) -> list[SftText]:
        space = 1 if style == "plain" else 0  # it opens the completion, and belongs to the first span
        spans = [
            Span(span.name, span.start + space if span.start else 0, span.end + space)
            for span in self.trained_spans()
        ]
        return [SftText(self.response.column(example, style), spans)]

    def token_rows(self, name: str, encoder: ExampleEncoder) -> list[SftRow]:
        masks = encoder.loss_masks(name, self.response, self.trained_spans())
        return [
            SftRow(exchange.prompt, exchange.response, mask)
            for exchange, mask in zip(encoder.exchanges(self.response), masks, strict=True)
        ]

    def trl_trainer(self, train: TrainConfig) -> TrlTrainer:
        from trl import SFTConfig, SFTTrainer

        options = {"max_length": None, **self.loss.model_dump(exclude_none=True)}
        return TrlTrainer(SFTTrainer, SFTConfig, options, loss_is_share_of_step=True)
