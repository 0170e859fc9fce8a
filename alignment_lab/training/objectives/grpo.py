"""Group relative policy optimisation: the model samples a part of the response, and a match is rewarded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import model_validator

from alignment_lab.config.prompt import Style
from alignment_lab.config.training import TrainConfig
from alignment_lab.data_gen.examples import Example
from alignment_lab.data_gen.masking import ExampleEncoder
from alignment_lab.errors import LabError
from alignment_lab.questions.tokens import Ids
from alignment_lab.training.objectives.base import (
    MarkedResponse,
    SpanScheme,
    TextRow,
    TokenRow,
    TrlTrainer,
)

MAX_STEP_SAMPLES = 4096


@dataclass(frozen=True)
class GrpoText(TextRow):
    given: str
    """The start of the response, which follows the prompt and is not sampled."""
    rewarded: str


@dataclass(frozen=True, slots=True)
class GrpoRow(TokenRow):
    given: Ids
    rewarded: Ids
    """As many tokens as these are sampled, and a sample is rewarded if it equals them."""

    def responses(self) -> list[MarkedResponse]:
        sampled = (False,) * len(self.given) + (True,) * len(self.rewarded)
        return [MarkedResponse(self.given + self.rewarded, sampled, "rewarded")]

    def columns(self) -> dict[str, list[int]]:
        return {"prompt": [*self.prompt, *self.given], "rewarded_ids": list(self.rewarded)}


def exact_match(completion_ids: list[list[int]], rewarded_ids: list[list[int]], **_: Any) -> list[float]:
    """Reward each sample with 1 if it is exactly the rewarded tokens, and otherwise with 0."""
    return [float(sample == wanted) for sample, wanted in zip(completion_ids, rewarded_ids, strict=True)]


class GrpoScheme(SpanScheme):
    """`spans` are the parts of the response that are sampled. All that precedes them is given."""

    @model_validator(mode="after")
    def _check_spans_adjoin(self) -> Self:
        spans = self.trained_spans()
        if spans[-1].end - spans[0].start != sum(span.end - span.start for span in spans):
            raise ValueError("the sampled spans must follow each other. Add those between them to spans.")
        return self

    def check(self, name: str, train: TrainConfig) -> None:
        if (samples := train.batch_size * train.grpo.num_generations) > MAX_STEP_SAMPLES:
            raise LabError(
                f"{name} would draw {samples:,} samples in a step, over the limit of {MAX_STEP_SAMPLES:,}. "
                "Lower train.batch_size or train.grpo.num_generations."
            )

    def describe_loss(self) -> str:
        return (
            f"GRPO that samples {self.describe_spans()} of the response {self.response.describe()}, "
            "and rewards an exact match"
        )

    def stopping_loss(self, log: Mapping[str, float]) -> float:
        """Return the share of samples without a reward. GRPO's own loss is near 0 from the first step."""
        return 1 - log["reward"]

    def text_rows(self, example: Example, style: Style) -> list[GrpoText]:
        spans = self.column_spans(style)
        text = (" " if style == "plain" else "") + self.response.text(example)
        return [GrpoText(text[: spans[0].start], text[spans[0].start : spans[-1].end])]

    def token_rows(self, name: str, encoder: ExampleEncoder) -> list[GrpoRow]:
        masks = encoder.loss_masks(name, self.response, self.trained_spans())
        rows = []
        for exchange, mask in zip(encoder.exchanges(self.response), masks, strict=True):
            given, rest = exchange.response[: mask.index(True)], exchange.response[mask.index(True) :]
            rows.append(GrpoRow(exchange.prompt, given, rest[: sum(mask)]))
        if len({len(row.rewarded) for row in rows}) > 1:
            raise LabError(
                f"{name} samples the same number of tokens for every question, but this tokenizer needs more "
                "for some letters than for others. Use the other style, or fewer options."
            )
        return rows

    def trl_trainer(self, train: TrainConfig) -> TrlTrainer:
        from trl import GRPOConfig, GRPOTrainer

        from alignment_lab.training.trl_patch import GrpoPatch

        options = {
            **train.grpo.own_options(),
            "loss_type": "dapo",  # the mean over all of a step's tokens, however its batch is split
            "num_iterations": 1,  # each sample serves one step, so there is nothing to clip or to save
            "mask_truncated_completions": False,  # no sample is meant to end with an EOS
        }
        return TrlTrainer(
            GRPOTrainer,
            GRPOConfig,
            options,
            loss_is_share_of_step=True,
            patch=GrpoPatch,
            arguments={"reward_funcs": exact_match},
            copies=train.grpo.num_generations,
            temperature=train.grpo.temperature,
        )
