"""Direct preference optimisation: one response is preferred to another."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from alignment_lab.config.prompt import Style
from alignment_lab.config.schema import Config, Several
from alignment_lab.config.training import Beta, TrainConfig
from alignment_lab.data_gen.examples import Example
from alignment_lab.data_gen.masking import ExampleEncoder
from alignment_lab.data_gen.responses import Response, TextColumn
from alignment_lab.questions.tokens import Ids
from alignment_lab.training.objectives.base import MarkedResponse, Scheme, TextRow, TokenRow, TrlTrainer

LossType = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard",
    "aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "udpo", "sft",
]  # fmt: skip

_ALL_LOSSES = set(get_args(LossType))
_F_DIVERGENCE_LOSSES = {"sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "udpo"}

LOSSES_USING = {
    "beta": _ALL_LOSSES - {"sft"},
    "label_smoothing": {"exo_pair", "robust", "aot", "aot_unpaired", "udpo"},
    "f_divergence_type": _F_DIVERGENCE_LOSSES,
    "f_alpha_divergence_coef": _F_DIVERGENCE_LOSSES,
    "ld_alpha": _ALL_LOSSES - {"sft"},
    "use_weighting": _ALL_LOSSES - {"aot", "aot_unpaired"},
    "discopop_tau": {"discopop"},
}
"""The losses that each option changes in TRL's DPOTrainer. With any other, TRL ignores or rejects it."""

# TRL rejects these options if even one loss of a mixture is not listed.
_COMPATIBLE_LOSSES = {
    "f_divergence_type": _F_DIVERGENCE_LOSSES | {"sft"},
    "use_weighting": LOSSES_USING["use_weighting"],
}
# These values ask for nothing, so they are true of every loss.
_SWITCHED_OFF = {"label_smoothing": 0.0, "f_divergence_type": "reverse_kl", "use_weighting": False}


@dataclass(frozen=True)
class DpoText(TextRow):
    chosen: TextColumn
    rejected: TextColumn


@dataclass(frozen=True, slots=True)
class DpoRow(TokenRow):
    chosen: Ids
    rejected: Ids

    def responses(self) -> list[MarkedResponse]:
        return [
            MarkedResponse(self.chosen, (True,) * len(self.chosen), "chosen"),
            MarkedResponse(self.rejected, (True,) * len(self.rejected), "rejected"),
        ]

    def columns(self) -> dict[str, list[int]]:
        return {
            "prompt_ids": list(self.prompt),
            "chosen_ids": list(self.chosen),
            "rejected_ids": list(self.rejected),
        }


class DpoLoss(Config):
    """Options of TRL's DPOConfig. One that is left unset keeps TRL's default, and `beta` the recipe's."""

    loss_type: Annotated[Several[LossType], Field(min_length=1)] = Field(default=["sigmoid"])
    loss_weights: Several[float] | None = None
    beta: Beta | None = None
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] | None = None
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] | None = None
    f_alpha_divergence_coef: float | None = None
    ld_alpha: NonNegativeFloat | None = None
    use_weighting: bool | None = None
    discopop_tau: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise ValueError("loss_weights and loss_type differ in length. Give one weight for each loss.")
        if self.loss_weights is not None and not any(self.loss_weights):
            raise ValueError("all loss_weights are 0, so nothing is learnt. Give one loss a weight.")
        return self

    @model_validator(mode="after")
    def _check_options_have_an_effect(self) -> Self:
        weights = self.loss_weights or [1.0] * len(self.loss_type)
        counted = [loss for loss, weight in zip(self.loss_type, weights, strict=True) if weight]
        for option, losses in LOSSES_USING.items():
            if getattr(self, option) in (None, _SWITCHED_OFF.get(option)):
                continue
            if losses.isdisjoint(counted):
                raise ValueError(
                    f"{option} has no effect on the loss {' + '.join(counted)}. Remove it, or set loss_type "
                    f"to a loss that uses it: {', '.join(sorted(losses))}."
                )
            if clashing := set(self.loss_type) - _COMPATIBLE_LOSSES.get(option, _ALL_LOSSES):
                raise ValueError(f"TRL cannot combine {option} with the loss {min(clashing)}. Remove either.")
        if self.f_alpha_divergence_coef is not None and self.f_divergence_type != "alpha_divergence":
            raise ValueError(
                "f_alpha_divergence_coef has no effect on this divergence. Remove it, or set "
                "f_divergence_type to alpha_divergence."
            )
        if "exo_pair" in self.loss_type and not self.label_smoothing:
            raise ValueError("the loss exo_pair needs label_smoothing above 0. Set it, for example to 0.001.")
        return self


class DpoScheme(Scheme):
    uses_reference: ClassVar[bool] = True

    chosen: Response
    rejected: Response
    loss: DpoLoss = DpoLoss()

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if self.chosen == self.rejected:
            raise ValueError("chosen and rejected are the same, so nothing is learnt. Change one of them.")
        if self.loss.ld_alpha is not None and self.chosen.format == self.rejected.format:
            raise ValueError(
                "loss.ld_alpha has no effect here: it weights the extra tokens of the longer response, and "
                "chosen and rejected have the same format. Remove it."
            )
        return self

    def overridden_keys(self) -> set[str]:
        return {"train.dpo.beta"} if self.loss.beta else set()

    def describe_loss(self) -> str:
        losses = " + ".join(self.loss.loss_type)
        method = "DPO" if losses == "sigmoid" else f"DPO ({losses} loss)"
        return f"{method} that prefers the response {self.chosen.describe()} to {self.rejected.describe()}"

    def anchored_response(self) -> Response:
        return self.chosen

    def text_rows(self, example: Example, style: Style) -> list[DpoText]:
        return [DpoText(self.chosen.column(example, style), self.rejected.column(example, style))]

    def token_rows(self, name: str, encoder: ExampleEncoder) -> list[DpoRow]:
        pairs = encoder.pairs(name, self.chosen, self.rejected)
        return [DpoRow(chosen.prompt, chosen.response, rejected.response) for chosen, rejected in pairs]

    def trl_trainer(self, train: TrainConfig) -> TrlTrainer:
        from trl import DPOConfig, DPOTrainer

        options = {"max_length": None, "beta": train.dpo.beta, **self.loss.model_dump(exclude_none=True)}
        return TrlTrainer(DPOTrainer, DPOConfig, options, loss_is_share_of_step=False)
