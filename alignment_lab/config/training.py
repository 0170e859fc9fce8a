"""The `data`, `lora` and `train` blocks of a recipe. docs/recipes.md describes each key."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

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

    r: Annotated[int, Field(gt=0, le=1024)] = 8
    lora_alpha: Annotated[int, Field(gt=0, le=65_536)] = 16
    target_modules: Annotated[Several[str], Field(min_length=1)] = Field(default=["all-linear"])


class ObjectiveConfig(Config):
    """A `train.<objective>` block: the keys of `train` that one objective may set for itself."""

    max_steps: Step | None = None
    stop_loss: NonNegativeFloat | None = None
    learning_rate: LearningRate | None = None
    warmup_steps: WarmupSteps | None = None
    weight_decay: WeightDecay | None = None
    max_grad_norm: GradientNorm | None = None

    def overrides(self) -> dict[str, int | float]:
        """Return the keys of `train` that this block sets."""
        return self.model_dump(include=set(ObjectiveConfig.model_fields), exclude_none=True)


class DpoTrainConfig(ObjectiveConfig):
    beta: Beta = 0.1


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

    # One block for each objective, under the name that its schemes give as `objective`.
    sft: ObjectiveConfig = ObjectiveConfig()
    dpo: DpoTrainConfig = DpoTrainConfig()

    def blocks(self) -> dict[str, ObjectiveConfig]:
        """Return each objective's block by its name."""
        return {name: value for name, value in self if isinstance(value, ObjectiveConfig)}

    def of(self, objective: str) -> Self:
        """Return the settings that an objective trains with: these, overridden by its own block."""
        return self.model_copy(update=self.blocks()[objective].overrides())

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
