"""Kahneman-Tversky optimisation: each response is desirable or undesirable by itself."""

from dataclasses import dataclass
from typing import ClassVar, Self

from pydantic import model_validator

from alignment_lab.config.prompt import Style
from alignment_lab.config.training import TrainConfig
from alignment_lab.data_gen.examples import Example
from alignment_lab.data_gen.masking import ExampleEncoder
from alignment_lab.data_gen.responses import Response, TextColumn
from alignment_lab.questions.tokens import Ids
from alignment_lab.training.objectives.base import MarkedResponse, Scheme, TextRow, TokenRow, TrlTrainer


@dataclass(frozen=True)
class KtoText(TextRow):
    completion: TextColumn
    label: bool
    """Whether the completion is desirable."""


@dataclass(frozen=True, slots=True)
class KtoRow(TokenRow):
    desirable: Ids
    undesirable: Ids
    mismatched: tuple[Ids, Ids]
    """Another example's two responses. KTO estimates from them how far the model has moved."""

    def responses(self) -> list[MarkedResponse]:
        return [
            MarkedResponse(self.desirable, (True,) * len(self.desirable), "desirable"),
            MarkedResponse(self.undesirable, (True,) * len(self.undesirable), "undesirable"),
        ]

    def sequences(self) -> list[Ids]:
        return [self.prompt + ids for ids in (self.desirable, self.undesirable, *self.mismatched)]

    def columns(self) -> dict[str, list[int]]:
        return {
            "prompt_ids": list(self.prompt),
            "desirable_ids": list(self.desirable),
            "undesirable_ids": list(self.undesirable),
            "KL_desirable_ids": list(self.mismatched[0]),
            "KL_undesirable_ids": list(self.mismatched[1]),
        }

    def trl_rows(self) -> list[dict[str, list[int] | bool]]:
        sides = zip((self.desirable, self.undesirable), self.mismatched, (True, False), strict=True)
        return [
            {
                "prompt_ids": list(self.prompt),
                "completion_ids": list(own),
                "KL_completion_ids": list(other),
                "label": label,
            }
            for own, other, label in sides
        ]


class KtoScheme(Scheme):
    uses_reference: ClassVar[bool] = True

    desirable: Response
    undesirable: Response

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if self.desirable == self.undesirable:
            raise ValueError("desirable and undesirable are the same, so nothing is learnt. Change one.")
        return self

    def describe_loss(self) -> str:
        return (
            f"KTO with the desirable response {self.desirable.describe()} and the undesirable response "
            f"{self.undesirable.describe()}"
        )

    def anchored_response(self) -> Response:
        return self.desirable

    def text_rows(self, example: Example, style: Style) -> list[KtoText]:
        return [
            KtoText(self.desirable.column(example, style), True),
            KtoText(self.undesirable.column(example, style), False),
        ]

    def token_rows(self, name: str, encoder: ExampleEncoder) -> list[KtoRow]:
        pairs = encoder.pairs(name, self.desirable, self.undesirable)
        responses = [(good.response, bad.response) for good, bad in pairs]
        # TRL borrows from the previous row of the same pass. Borrowing from the previous example gives the
        # same rows however a batch is split. The first example borrows from the second.
        borrowed = [*responses[:2][-1:], *responses[:-1]]
        return [
            KtoRow(good.prompt, good.response, bad.response, other)
            for (good, bad), other in zip(pairs, borrowed, strict=True)
        ]

    def trl_trainer(self, train: TrainConfig) -> TrlTrainer:
        from trl import KTOConfig, KTOTrainer

        from alignment_lab.training.trl_patch import KtoPatch

        options = {"max_length": None, **train.kto.own_options()}
        return TrlTrainer(KTOTrainer, KTOConfig, options, loss_is_share_of_step=False, patch=KtoPatch)
