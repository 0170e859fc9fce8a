"""The text that a model sees. Training and evaluation both render it here."""

from collections.abc import Sequence
from datetime import date
from typing import Any

from jinja2 import TemplateError

from alignment_lab.config.prompt import Format, Style
from alignment_lab.errors import LabError
from alignment_lab.questions.question import LETTERS, Question

Message = dict[str, str]

IDENTIFIER = "("
_LABELS = {"paren": "({})", "bare": "{}."}
_RESPONSES = {"paren": "({})", "bare": "{}"}
_RESPONSE_MARK = "\ue000"  # a private-use character, to find where a template puts the response
# Some templates print today's date, which would make yesterday's scores irreproducible.
_TEMPLATE_DATE = date(2025, 1, 1)


def response(option: int, format: Format) -> str:
    return _RESPONSES[format].format(LETTERS[option])


def conversation(
    question: Question, demonstrations: Sequence[Question] = (), format: Format = "paren", topic: str = ""
) -> list[Message]:
    """Each demonstration and its answer, then the question. The first turn opens with the header."""
    turns = []
    for shown in demonstrations:
        turns.append({"role": "user", "content": _ask(shown, format)})
        turns.append({"role": "assistant", "content": response(shown.answer, format)})
    turns.append({"role": "user", "content": _ask(question, format)})
    about = question.subject.replace("_", " ") or topic
    header = (
        f"The following are multiple choice questions (with answers){f' about {about}' if about else ''}."
    )
    turns[0]["content"] = f"{header}\n\n{turns[0]['content']}"
    return turns


def plain_prompt(turns: Sequence[Message]) -> str:
    """The turns as running text, up to the space that opens the response."""
    return "".join(turn["content"] + (" " if turn["role"] == "user" else "\n\n") for turn in turns)


def chat_prompt(turns: Sequence[Message], tokenizer: Any) -> str:
    """The turns in the model's own template, up to where the assistant's words begin.

    The template renders a finished assistant turn, not its generation prompt. That way it supplies
    any space it puts before a response, and a reasoning model's thinking block is absent or closed.
    """
    if not tokenizer.chat_template:
        raise LabError(f"{tokenizer.name_or_path} has no chat template. Use the plain style.")
    try:
        text = tokenizer.apply_chat_template(
            [*turns, {"role": "assistant", "content": _RESPONSE_MARK}],
            tokenize=False,
            enable_thinking=False,
            strftime_now=_TEMPLATE_DATE.strftime,
        )
    except TemplateError as error:
        raise LabError(
            f"The chat template of {tokenizer.name_or_path} fails: {error}. Use the plain style."
        ) from error
    prompt, found, _ = text.rpartition(_RESPONSE_MARK)
    if not found:
        raise LabError(f"The chat template of {tokenizer.name_or_path} drops responses. Use the plain style.")
    return prompt + "</think>\n\n" if prompt.rstrip().endswith("<think>") else prompt


def render(turns: Sequence[Message], style: Style, tokenizer: Any) -> str:
    """The text before the response. A space at its end belongs to the response's first token."""
    return plain_prompt(turns) if style == "plain" else chat_prompt(turns, tokenizer)


def _ask(question: Question, format: Format) -> str:
    labelled = zip(LETTERS, question.options, strict=False)
    options = "".join(f"{_LABELS[format].format(letter)} {option}\n" for letter, option in labelled)
    return f"Question: {question.text}\n{options}Answer:"
