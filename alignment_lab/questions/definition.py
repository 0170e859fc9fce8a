"""The YAML file that defines a task."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from alignment_lab.config.schema import Config, read_mapping, validate
from alignment_lab.errors import suggestion
from alignment_lab.questions.publishers import LAYOUTS

# A file's name may hold a comma, so one string is one path.
Paths = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
ColumnNames = Annotated[
    str, BeforeValidator(lambda value: ",".join(map(str, value)) if isinstance(value, list) else value)
]


class Hub(Config):
    """Files of a Hugging Face data set."""

    repo: str
    revision: str
    questions: Paths = Field(min_length=1)
    demonstrations: Paths = Field(default_factory=list)
    train: Paths = Field(default_factory=list)
    warning: str = ""
    """A known fault of this copy, which is shown on every load."""

    @field_validator("revision")
    @classmethod
    def _is_pinned(cls, revision: str) -> str:
        if len(revision) != 40 or revision.strip("0123456789abcdef"):
            raise ValueError(f"'{revision}' can change. Give the commit's full hash of 40 characters.")
        return revision


class Definition(Config):
    """The keys of a task YAML."""

    questions: Paths = Field(default_factory=list)
    demonstrations: Paths = Field(default_factory=list)
    extra_demonstrations: Paths = Field(default_factory=list)
    """Read after `demonstrations` where they exist."""
    train: Paths = Field(default_factory=list)
    """The training split. It is read only when a recipe trains on this task."""
    hub: Hub | None = None
    layout: str | None = None
    columns: dict[str, ColumnNames] = Field(default_factory=dict)
    answer_base: Literal[0, 1] | None = None
    encoding: str | None = None
    topic: str = ""
    instruction: str = ""
    """A line added below each question's text."""
    ordered: bool = False
    shuffle: bool = False
    """Whether rows take a fixed random order that does not depend on their order in the files."""
    rows: PositiveInt | None = None
    subjects: PositiveInt | None = None
    """With `rows`, the size of the whole task: anything smaller is marked partial."""

    @field_validator("layout")
    @classmethod
    def _is_known(cls, layout: Any) -> Any:
        if layout is not None and layout not in LAYOUTS:
            raise ValueError(f"'{layout}' is unknown. {suggestion(layout, LAYOUTS)}")
        return layout

    @model_validator(mode="after")
    def _layout_stands_alone(self) -> Self:
        if self.layout and (self.columns or self.answer_base is not None):
            raise ValueError(
                "'layout' fixes the columns and how answers are numbered. Remove it, or remove 'columns' "
                "and 'answer_base'."
            )
        return self


def read_definition(path: Path) -> Definition:
    return validate(Definition, read_mapping(path), str(path))
