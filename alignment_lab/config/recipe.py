"""A study as checked data. docs/recipes.md describes each key."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from alignment_lab import bundled
from alignment_lab.config.prompt import Format, PromptConfig, Style, prompt_grid
from alignment_lab.config.schema import Config, Several
from alignment_lab.config.training import AdapterConfig, DataConfig, TrainConfig
from alignment_lab.config.wording import Wording
from alignment_lab.errors import suggestion

Device = Literal["auto", "cuda", "split", "mps", "cpu"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8", "nf4"]
Demonstrations = Literal["own", "word_picking"]

PAPER_SCHEMES = ["sft-format", "sft-choice", "sft-mixed", "dpo-format", "dpo-choice", "dpo-mixed"]

_OVERRIDABLE = ("max_steps", "stop_loss", "learning_rate", "warmup_steps", "weight_decay", "max_grad_norm")
FORMAT_1_KEYS = frozenset(
    {
        "style",
        *(f"data.{key}" for key in ("task", "questions", "options", "distractors", "spell_out")),
        *(f"data.{key}" for key in ("counterbalance", "words", "templates")),
        *(f"lora.{key}" for key in ("r", "lora_alpha", "target_modules")),
        *(f"{block}.{key}" for block in ("train", "train.sft", "train.dpo") for key in _OVERRIDABLE),
        *("train.batch_size", "train.checkpoints", "train.dpo.beta"),
    }
)
"""The training keys of alignment-lab 0.1.0. The names of default run directories rest on them: add none."""
# Each of these is one value, although it is a mapping. Otherwise an added entry would be a key that an
# earlier training lacks, and fingerprints compare only the keys that both have.
MAPPING_KEYS = ("lora.options.rank_pattern", "lora.options.alpha_pattern")

Name = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
"""Of something shipped or on the hub, or else a path."""
HomePath = Annotated[Path, AfterValidator(lambda path: path.expanduser())]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


def _distinct(items: list[Any]) -> list[Any]:
    repeated = [item for index, item in enumerate(items) if item in items[:index]]
    if repeated:
        raise ValueError(f"{repeated[0]} is listed twice. List it once.")
    return items


Distinct = AfterValidator(_distinct)
NotEmpty = Field(min_length=1)
Shots = Annotated[Several[Annotated[int, Field(ge=0, le=1000)]], NotEmpty, Distinct]
Draws = Annotated[int, Field(ge=1, le=100)]


def task_name(task: str | Path) -> str:
    """A task is called after its file, without the file's endings."""
    return Path(Path(task).absolute().name.removesuffix(".gz")).stem


class ModelConfig(Config):
    name: Name = ""
    revision: str | None = None
    device: Device = "auto"
    precision: Precision = "auto"
    max_length: PositiveInt | None = None
    token_budget: Annotated[int, Field(ge=1, le=2**17)] = 2048
    trust_remote_code: bool = False


class Stage(Config):
    """One model of a recipe that compares several."""

    name: Name
    revision: str | None = None
    adapter: HomePath | None = None
    styles: Annotated[Several[Style], NotEmpty, Distinct] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        if value is None:
            raise ValueError("this model is not on the hub. Set the key to the folder that holds it.")
        return {"name": value} if isinstance(value, str | Path) else value


class EvalConfig(Config):
    """Which questions are scored, and in which prompts. Recipes, commands and the callback all use it."""

    tasks: Annotated[Several[Name], NotEmpty, Distinct] = ["word_picking", "general_knowledge"]
    data: Path | dict[str, Path] = {}
    subjects: dict[str, Annotated[Several[str], Distinct]] = {}
    limit: PositiveInt | None = None
    checkpoint_limit: NonNegativeInt | None = None
    base_shots: Shots = [0, 5]
    final_shots: Shots = [0]
    formats: Annotated[Several[Format], NotEmpty, Distinct] = ["paren"]
    styles: Annotated[Several[Style], NotEmpty, Distinct] | None = None
    draws: Draws = 1
    demonstrations: Annotated[Several[Demonstrations], NotEmpty, Distinct] = ["own"]
    seed: Seed = 0
    rotate: bool = False
    generate: bool = False
    columns: dict[str, str] = {}
    answer_base: Literal[0, 1] | None = None
    encoding: str | None = None

    def prompts(self, shots: Sequence[int] = (), styles: Sequence[Style] = ()) -> list[PromptConfig]:
        """Every combination of the settings, with other shots or styles if they are given."""
        styles = styles or self.styles or ["plain"]
        return prompt_grid(shots or self.base_shots, self.formats, styles, self.demonstrations, self.draws)

    def data_for(self, task: str) -> Path | None:
        """`data` is one folder for all tasks, or a folder for each of some."""
        return self.data.get(task_name(task)) if isinstance(self.data, dict) else self.data

    @model_validator(mode="after")
    def _keys_name_tasks(self) -> Self:
        known = {*bundled.names(bundled.TASKS), *(task_name(task) for task in self.tasks)}
        for key, by_task in (("data", self.data), ("subjects", self.subjects)):
            for name in by_task.keys() - known if isinstance(by_task, dict) else ():
                raise ValueError(f"{key}.{name} names no task. {suggestion(name, known)}")
        return self


class WandbConfig(Config):
    mode: Literal["offline", "online", "disabled"] | None = None
    project: str | None = None
    entity: str | None = None
    adapters: bool = False
    questions: bool = False


class Recipe(Config):
    model: ModelConfig = ModelConfig()
    models: dict[str, dict[str, Stage]] = {}
    schemes: Annotated[Several[Name], Distinct] = PAPER_SCHEMES
    seeds: Annotated[Several[Seed], NotEmpty, Distinct] = [0]
    style: Style = "plain"
    prompt: Path | None = None
    data: DataConfig = DataConfig()
    lora: AdapterConfig = AdapterConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    wandb: WandbConfig = WandbConfig()

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if bool(self.model.name) == bool(self.models):
            raise ValueError("set either model.name, to train one model, or models, to compare several.")
        if self.models and self.model.revision:
            raise ValueError("model.revision does not apply to models. Give each stage its own revision.")
        if self.models and self.schemes:
            raise ValueError("a recipe that lists models only evaluates them. Set 'schemes: []'.")
        if self.schemes and self.train.batch_size % self.data.rotations:
            raise ValueError(
                f"train.batch_size={self.train.batch_size} would split the {self.data.options} rotations of "
                f"a question. Make it a multiple of {self.data.options}, or set data.counterbalance=false."
            )
        return self

    @property
    def wording(self) -> Wording:
        return Wording.read(self.prompt)

    @property
    def eval_styles(self) -> list[Style]:
        return self.eval.styles or [self.style]

    def base_prompts(self) -> list[PromptConfig]:
        """Every prompt that any model is scored in. The base model gets all that its checkpoints get."""
        shots = set(self.eval.base_shots)
        if self.schemes:
            shots |= {*self.eval.final_shots, *([] if self.eval.checkpoint_limit == 0 else [0])}
        stages = [stage for family in self.models.values() for stage in family.values()]
        styles = dict.fromkeys(chain(*(stage.styles or self.eval_styles for stage in stages)))
        return self.eval.prompts(sorted(shots), list(styles) or self.eval_styles)

    def training_keys(self) -> dict[str, Any]:
        """Return the dotted keys that decide what an adapter learns, apart from the model's.

        `data.test_questions` and `data.split_test` only select questions, which have a digest of their own.
        """
        content = self.model_dump(mode="json", include={"style", "data", "lora", "train"})
        return {
            key: value
            for key, value in flattened(content)
            if key not in ("data.test_questions", "data.split_test", "train.accumulation_steps")
        }


def defaults_added_since_format_1() -> dict[str, Any]:
    """Return the later keys that bear on SFT and DPO, with their defaults: 0.1.0 always trained that way."""
    recipe = Recipe.model_construct()
    others = tuple(f"train.{name}." for name in recipe.train.blocks() if name not in ("sft", "dpo"))
    return {
        key: value
        for key, value in recipe.training_keys().items()
        if key not in FORMAT_1_KEYS and not key.startswith(others)
    }


def flattened(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested blocks with its dotted key."""
    for key, value in content.items():
        if isinstance(value, Mapping) and f"{prefix}{key}" not in MAPPING_KEYS:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
