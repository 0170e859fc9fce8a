"""The options that `eval`, `calibrate` and the training callback have in common."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import NonNegativeInt, PositiveInt

from alignment_lab.config.prompt import Format, PromptConfig, Style, prompt_grid
from alignment_lab.config.recipe import (
    DataConfig,
    Distinct,
    EvalConfig,
    HomePath,
    ModelConfig,
    Name,
    NotEmpty,
    Seed,
)
from alignment_lab.config.schema import Config, Several, validate
from alignment_lab.contenders import trained_marks
from alignment_lab.eval.assignments import assign_all, load_tasks
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.question import Task

_FLAGS = {"name": "model", "columns": "column", "methods": "method", "subjects": "subject"}


class TaskOptions(Config):
    task: Annotated[list[Name], NotEmpty, Distinct]
    data: Path | dict[str, Path] | None = None
    shots: Annotated[Several[NonNegativeInt], NotEmpty, Distinct] = [0]
    format: Annotated[Several[Format], NotEmpty, Distinct] = ["paren"]
    style: Annotated[Several[Style], NotEmpty, Distinct] = ["plain"]
    demonstrations: Annotated[Several[Literal["own", "word_picking"]], NotEmpty, Distinct] = ["own"]
    draws: PositiveInt = 1
    subjects: Annotated[Several[str], Distinct] | dict[str, list[str]] = []
    limit: PositiveInt | None = None
    seed: Seed = 0
    columns: dict[str, str] = {}
    answer_base: Literal[0, 1] | None = None
    encoding: str | None = None
    word_picking: DataConfig = DataConfig()

    def tasks(self) -> list[Task]:
        return load_tasks(
            self.choice(), self.word_picking, self.columns, self.answer_base, self._trained(), self.encoding
        )

    def _trained(self) -> list[str]:
        return []

    def settings(self) -> list[PromptConfig]:
        return prompt_grid(self.shots, self.format, self.style, self.demonstrations, self.draws)

    def assignments(self, tasks: list[Task]) -> list[EvalSet]:
        return assign_all(tasks, self.settings(), self.choice(), self.word_picking)

    def choice(self) -> EvalConfig:
        choice = {"tasks": self.task, "data": self.data or {}, "limit": self.limit, "seed": self.seed}
        subjects = (
            self.subjects
            if isinstance(self.subjects, dict)
            else {Path(t).stem: self.subjects for t in self.task}
        )
        return validate(EvalConfig, choice | {"subjects": subjects}, "options")


class ModelOptions(ModelConfig):
    adapter: HomePath | None = None

    def loading(self, **changes: object) -> ModelConfig:
        return ModelConfig.model_validate(self.model_dump(include=set(ModelConfig.model_fields)) | changes)


class EvalOptions(TaskOptions, ModelOptions):
    def _trained(self) -> list[str]:
        return trained_marks(self.adapter)

    def command(self, name: str) -> str:
        """The command line that has these options."""
        return shlex.join(["alignment-lab", name, *self._arguments()])

    def _arguments(self) -> Iterator[str]:
        given = self.model_dump(mode="json", exclude_defaults=True, exclude={"word_picking"})
        for key, value in given.items():
            flag = "--" + _FLAGS.get(key, key).replace("_", "-")
            if key == "columns":
                value = [f"{ours}={theirs}" for ours, theirs in value.items()]
            elif isinstance(value, dict):  # by task, as a recipe gives it
                value = [",".join(each) if isinstance(each, list) else each for each in value.values()]
            for each in value if isinstance(value, list) else [value]:
                yield from [flag] if each is True else [flag, str(each)]


def listed(task: object) -> object:
    """A single task as a list. Unlike other options it is not split at commas, which a path may hold."""
    return [task] if isinstance(task, str | Path) else task
