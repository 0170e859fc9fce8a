"""The responses that schemes train on, such as "It's (B)", and the named parts of their text."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal

from pydantic import AfterValidator

from alignment_lab import bundled
from alignment_lab.config.prompt import Style
from alignment_lab.config.schema import Config, read_mapping
from alignment_lab.data_gen.examples import Example, LetterChoice
from alignment_lab.errors import suggestion
from alignment_lab.questions.prompts import IDENTIFIER, Message
from alignment_lab.questions.question import LETTERS

_SLOT = "{letter}"
_LETTER_IN_WORDS = {"right": "the right letter", "wrong": "a wrong letter", "random": "a random letter"}

SpanName = Literal["lead", "identifier", "letter", "rest"]
TextColumn = str | list[Message]
"""Text as TRL reads it: a string in the plain style, and a list of messages in the chat style."""


@dataclass(frozen=True)
class Span:
    """A part of a response, in characters. "It's (B)" is the lead "It's", then " (", "B" and the rest ")"."""

    name: SpanName
    start: int
    end: int


@cache
def _named_formats() -> dict[str, str]:
    return read_mapping(bundled.DATA_GEN / "formats.yaml")


def _format_text(format: str) -> str:
    """Replace a format's name by its text, and check that the text has one place for the letter."""
    text = _named_formats().get(format, format).strip()
    if text.count(_SLOT) != 1:
        raise ValueError(
            f"'{format}' is neither the name of a format nor text with one {_SLOT}. "
            f"{suggestion(format, _named_formats())}"
        )
    return text


class Response(Config):
    """A format, and which letter goes into it."""

    format: Annotated[str, AfterValidator(_format_text)]
    letter: LetterChoice

    def text(self, example: Example) -> str:
        """Return this response to an example, such as "(B)"."""
        return self.format.replace(_SLOT, LETTERS[example.option(self.letter)])

    def column(self, example: Example, style: Style) -> TextColumn:
        """Return the response as a data file holds it. In the plain style it opens with a space."""
        text = self.text(example)
        return f" {text}" if style == "plain" else [{"role": "assistant", "content": text}]

    def describe(self) -> str:
        """Return a phrase such as '"(X)" with the right letter'."""
        return f'"{self.format.replace(_SLOT, "X")}" with {_LETTER_IN_WORDS[self.letter]}'

    def spans(self) -> list[Span]:
        """Split the text into its parts, leaving out empty ones. A space goes with what follows it."""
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
