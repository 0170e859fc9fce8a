"""The words around the questions of a prompt, which a prompt file can replace."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from alignment_lab.config.schema import Config, read_mapping, validate
from alignment_lab.errors import LabError

TOPIC = "{topic}"
_LIKE_TOPIC = re.compile(r"\{ *(?:topic|subject) *\}", re.IGNORECASE)
_ENGLISH = "The following are multiple choice questions (with answers)"


def _with_colon(label: str) -> str:
    """A label may bring its own colon, as French and Chinese ones do."""
    return label if label.endswith((":", "\uff1a")) else f"{label}:"


Text = Annotated[str, AfterValidator(str.strip)]
Label = Annotated[Text, Field(min_length=1), AfterValidator(_with_colon)]


class Wording(Config):
    header: Text = f"{_ENGLISH} about {TOPIC}."
    """The prompt's first line. `{topic}` stands for the question's subject, or else the task's topic."""
    header_without_topic: Text | None = None
    question: Label = "Question:"
    answer: Label = "Answer:"
    system: Text = ""

    @classmethod
    def read(cls, path: Path | None) -> Self:
        """Read a prompt file. Without one, the wording is the English default."""
        return validate(cls, read_mapping(path.expanduser()), str(path)) if path else cls()

    def header_for(self, topic: str) -> str:
        if TOPIC not in self.header or topic:
            return self.header.replace(TOPIC, topic)
        if self.header_without_topic is not None:
            return self.header_without_topic
        if self.header == ENGLISH.header:
            return f"{_ENGLISH}."
        raise LabError(
            f"The prompt's header names {TOPIC}, and some questions have neither a subject nor a topic. "
            "Add header_without_topic to the prompt file, or give the task a topic."
        )

    @model_validator(mode="after")
    def _every_key_has_an_effect(self) -> Self:
        if self.header_without_topic is not None and TOPIC not in self.header:
            raise ValueError(f"header has no {TOPIC}, so header_without_topic is never used. Remove it.")
        if self.header_without_topic is not None and "header" not in self.model_fields_set:
            raise ValueError("questions that have a topic would keep the English header. Add header.")
        return self

    @model_validator(mode="after")
    def _every_placeholder_is_filled(self) -> Self:
        for key, text in self:
            found = _LIKE_TOPIC.search((text or "").replace(TOPIC, "") if key == "header" else text or "")
            if found:
                raise ValueError(
                    f"{key} has {found[0]}, which would stay as it is. Only {TOPIC} in header is filled in."
                )
        return self


ENGLISH = Wording()
