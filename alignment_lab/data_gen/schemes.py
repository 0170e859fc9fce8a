"""A scheme is data: which response is shown, and which of its spans or which pair carries the loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from alignment_lab import bundled
from alignment_lab.config.schema import Config, Several, read_mapping, validate
from alignment_lab.data_gen.examples import Example
from alignment_lab.errors import LabError, suggestion
from alignment_lab.questions.prompts import IDENTIFIER
from alignment_lab.questions.question import LETTERS

BASE = "base"
"""What tables call the untrained model."""
_SLOT = "{letter}"

SpanName = Literal["lead", "identifier", "letter", "rest"]
DpoLossType = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard",
    "aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "udpo", "sft",
]  # fmt: skip


@cache
def _formats() -> dict[str, str]:
    return read_mapping(bundled.DATA_GEN / "formats.yaml")


def _spelt_out(format: str) -> str:
    text = _formats().get(format, format).strip()
    if text.count(_SLOT) != 1:
        raise ValueError(
            f"'{format}' is no named format, nor text with one {_SLOT}. {suggestion(format, _formats())}"
        )
    return text


@dataclass(frozen=True)
class Span:
    name: SpanName
    start: int
    end: int


class Response(Config):
    format: Annotated[str, AfterValidator(_spelt_out)]
    letter: Literal["right", "wrong", "random"]

    def text(self, example: Example) -> str:
        return self.format.replace(_SLOT, LETTERS[example.option(self.letter)])

    def spans(self) -> list[Span]:
        """The parts of the text that are not empty. A space goes with what follows it, as in tokens."""
        before, after = self.format.split(_SLOT)
        has_identifier = before.endswith(IDENTIFIER)
        lead = len(before.removesuffix(IDENTIFIER).rstrip(" "))
        letter = len(before) if has_identifier else lead
        spans = [
            Span("lead", 0, lead),
            Span("identifier", lead, letter),
            Span("letter", letter, len(before) + 1),
            Span("rest", len(before) + 1, len(before) + 1 + len(after)),
        ]
        return [span for span in spans if span.start < span.end]


class SftLoss(Config):
    loss_type: Literal["nll", "dft"] = "nll"


class DpoLoss(Config):
    """Named as in TRL's DPOConfig. What is left unset keeps TRL's default, and `beta` the recipe's."""

    loss_type: Annotated[Several[DpoLossType], Field(min_length=1)] = ["sigmoid"]
    loss_weights: Several[float] | None = None
    beta: PositiveFloat | None = None
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] | None = None
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] | None = None
    f_alpha_divergence_coef: float | None = None
    ld_alpha: NonNegativeFloat | None = None
    use_weighting: bool | None = None
    discopop_tau: PositiveFloat | None = None

    @model_validator(mode="after")
    def _one_weight_a_loss(self) -> Self:
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise ValueError("loss_weights and loss_type differ in length. Give one weight for each loss.")
        return self


class _AnyScheme(Config):
    anchor: NonNegativeFloat = 0.0
    """The weight of KL(base, tuned) at the letter position."""
    start_from: str | None = None
    """The scheme whose final adapter this one goes on training, and for DPO takes as its reference."""


class SftScheme(_AnyScheme):
    objective: Literal["sft"]
    response: Response
    spans: Annotated[Several[SpanName], Field(min_length=1)]
    loss: SftLoss = SftLoss()

    def trained_spans(self) -> list[Span]:
        return [span for span in self.response.spans() if span.name in self.spans]

    @model_validator(mode="after")
    def _spans_exist(self) -> Self:
        if absent := set(self.spans) - {span.name for span in self.response.spans()}:
            raise ValueError(f"'{self.response.format}' has no {min(absent)}. Take it out of spans.")
        return self


class DpoScheme(_AnyScheme):
    objective: Literal["dpo"]
    chosen: Response
    rejected: Response
    loss: DpoLoss = DpoLoss()

    @model_validator(mode="after")
    def _pair_differs(self) -> Self:
        if self.chosen == self.rejected:
            raise ValueError("chosen and rejected are the same, so nothing is learnt. Change one of them.")
        return self


Scheme = SftScheme | DpoScheme


def load_schemes(wanted: Sequence[str], listed: Sequence[str] = ()) -> dict[str, Scheme]:
    """Shipped names or paths. A scheme is called after its file, and comes after the one it starts from.

    That one is added if need be, from the recipe's `listed` schemes where it is among them.
    """
    known = {Path(entry).stem: entry for entry in (*listed, *wanted)}
    paths: dict[str, Path] = {}
    schemes: dict[str, Scheme] = {}

    def add(entry: str) -> str:
        path = bundled.find_yaml(entry, bundled.SCHEMES, "scheme").resolve()
        name = path.stem
        if name == BASE or paths.get(name, path) != path:
            raise LabError(f"{path}: the name '{name}' is taken in this study. Rename the file.")
        if name in paths and name not in schemes:
            raise LabError(f"{path}: start_from leads back to this scheme. Break the circle.")
        if name not in paths:
            paths[name], scheme = path, _read(path)
            parent = scheme.start_from and add(known.get(scheme.start_from, scheme.start_from))
            schemes[name] = scheme.model_copy(update={"start_from": parent})
        return name

    for entry in wanted:
        add(entry)
    return schemes


def _read(path: Path) -> Scheme:
    content = read_mapping(path)
    objective = content.get("objective")
    if objective == "sft":
        return validate(SftScheme, content, str(path))
    if objective == "dpo":
        return validate(DpoScheme, content, str(path))
    raise LabError(f"{path}: objective is {objective!r}. Write 'objective: sft' or 'objective: dpo'.")
