"""The `data`, `lora` and `train` blocks of a recipe. docs/recipes.md describes each key."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from alignment_lab.config.library_options import Alpha, PeftOptions, Rank, TrlOptions
from alignment_lab.config.schema import Config, Several

WORD_PICKING = "word_picking"

# These limits lie far beyond any sensible study. They turn a slip of the finger into a quick message.
MAX_ROWS = 5_000_000
MAX_STEPS = 1_000_000
MAX_TRAINED_ROWS = 20_000_000

Step = Annotated[int, Field(gt=0, le=MAX_STEPS)]
WarmupSteps = Annotated[int, Field(ge=0, le=MAX_STEPS)]
BatchSize = Annotated[int, Field(gt=0, le=4096)]
LearningRate = Annotated[float, Field(gt=0, le=1)]
WeightDecay = Annotated[float, Field(ge=0, le=100)]
GradientNorm = Annotated[float, Field(ge=0, le=1_000_000)]
Beta = Annotated[float, Field(gt=0, le=1000)]
LossWeight = Annotated[float, Field(ge=0, le=1000)]
Schedule = Literal["constant", "linear", "cosine"]


class DataConfig(Config):
    """Which questions a study trains on."""

    task: str = WORD_PICKING
    questions: PositiveInt = 1024
    test_questions: NonNegativeInt = 500
    split_test: bool = False
    """Train on a part of the task's test questions, which are then left out of its scores."""
    options: Annotated[int, Field(ge=2, le=26)] = 4
    distractors: Literal["random", "lookalike"] = "random"
    spell_out: bool = False
    counterbalance: bool | None = None
    """On by default only for word picking: rotating an option such as "Both A and B" would make it false."""
    words: Path | None = None
    templates: Path | None = None

    @property
    def rotations(self) -> int:
        """How many training rows are made of one question."""
        wanted = self.task == WORD_PICKING if self.counterbalance is None else self.counterbalance
        return self.options if wanted else 1

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if max(self.questions * self.rotations, self.test_questions) > MAX_ROWS:
            raise ValueError(f"that is more than the limit of {MAX_ROWS:,} rows. Ask for fewer questions.")
        return self

    @model_validator(mode="after")
    def _check_split_test(self) -> Self:
        if self.split_test and self.task == WORD_PICKING:
            raise ValueError(
                f"split_test has no effect on {WORD_PICKING}, whose training questions are generated. "
                "Remove it, or set data.task."
            )
        return self


class AdapterConfig(Config):
    """The LoRA adapter, with PEFT's names."""

    r: Rank = 8
    lora_alpha: Alpha = 16
    target_modules: Annotated[Several[str], Field(min_length=1)] = Field(default=["all-linear"])
    layers_to_transform: Annotated[Several[NonNegativeInt], Field(min_length=1)] | None = None
    """The layers that get an adapter, counted from 0. By default all do."""
    options: PeftOptions = PeftOptions()


class ObjectiveConfig(Config):
    """A `train.<objective>` block: the keys of `train` that one objective may set for itself."""

    max_steps: Step | None = None
    stop_loss: NonNegativeFloat | None = None
    learning_rate: LearningRate | None = None
    warmup_steps: WarmupSteps | None = None
    weight_decay: WeightDecay | None = None
    max_grad_norm: GradientNorm | None = None
    lr_scheduler_type: Schedule | None = None

    def overrides(self) -> dict[str, int | float | str]:
        """Return the keys of `train` that this block sets."""
        return self.model_dump(include=set(ObjectiveConfig.model_fields), exclude_none=True)

    def own_options(self) -> dict[str, Any]:
        """Return the keys that only this objective has."""
        return self.model_dump(exclude=set(ObjectiveConfig.model_fields))


class SftTrainConfig(ObjectiveConfig):
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0


class DpoTrainConfig(ObjectiveConfig):
    beta: Beta = 0.1


class KtoTrainConfig(ObjectiveConfig):
    """Its own keys are options of TRL's KTOConfig."""

    beta: Beta = 0.1
    loss_type: Literal["kto", "apo_zero_unpaired"] = "kto"
    desirable_weight: LossWeight = 1.0
    undesirable_weight: LossWeight = 1.0

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if not (self.desirable_weight or self.undesirable_weight):
            raise ValueError("both weights are 0, so nothing is learnt. Raise one of them.")
        return self


class GrpoTrainConfig(ObjectiveConfig):
    """Its own keys are options of TRL's GRPOConfig."""

    num_generations: Annotated[int, Field(ge=2, le=256)] = 8
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    scale_rewards: Literal["group", "none"] = "group"
    beta: LossWeight = 0.0


class TrainConfig(Config):
    """The optimiser, the batches and the checkpoints."""

    max_steps: Step = 32
    stop_loss: NonNegativeFloat = 0.0
    learning_rate: LearningRate = 1e-4
    warmup_steps: WarmupSteps = 2
    weight_decay: WeightDecay = 0.0
    max_grad_norm: GradientNorm = 1.0
    batch_size: BatchSize = 8
    accumulation_steps: BatchSize = 1
    checkpoints: Several[Step] | None = None
    lr_scheduler_type: Schedule = "constant"
    options: TrlOptions = TrlOptions()

    # An objective may have a block, under the name that its schemes give as `objective`.
    sft: SftTrainConfig = SftTrainConfig()
    dpo: DpoTrainConfig = DpoTrainConfig()
    kto: KtoTrainConfig = KtoTrainConfig()
    grpo: GrpoTrainConfig = GrpoTrainConfig()

    def blocks(self) -> dict[str, ObjectiveConfig]:
        """Return each objective's block by its name."""
        return {name: value for name, value in self if isinstance(value, ObjectiveConfig)}

    def of(self, objective: str) -> Self:
        """Return the settings that an objective trains with: these, overridden by its own block."""
        return self.model_copy(update=self.blocks().get(objective, ObjectiveConfig()).overrides())

    def rate_factor(self, step: int) -> float:
        """Return the share of `learning_rate` that a step uses, counting from 1.

        Neither the first step nor the last has a rate of 0. The stock warm-up starts at 0, and wastes a step.
        """
        warmup = max(self.warmup_steps, 1)
        if step <= warmup or self.lr_scheduler_type == "constant":
            return min(step / warmup, 1.0)
        done = (step - warmup) / (max(self.max_steps, warmup) - warmup + 1)
        return 1 - done if self.lr_scheduler_type == "linear" else (1 + math.cos(math.pi * done)) / 2

    def saves_at(self, step: int) -> bool:
        """Say whether a step gets a checkpoint. By default powers of two do, as most change comes early."""
        return step.bit_count() == 1 if self.checkpoints is None else step in self.checkpoints

    @model_validator(mode="after")
    def _check_batches(self) -> Self:
        if self.batch_size % self.accumulation_steps:
            raise ValueError(
                f"batch_size={self.batch_size} does not split into accumulation_steps="
                f"{self.accumulation_steps} equal parts. Change one of them."
            )
        steps = max(self.of(objective).max_steps for objective in self.blocks())
        if steps * self.batch_size > MAX_TRAINED_ROWS:
            raise ValueError(
                f"{steps:,} steps of {self.batch_size:,} rows are more than the limit of "
                f"{MAX_TRAINED_ROWS:,} rows in one training. Lower max_steps or batch_size."
            )
        return self
