"""The text that a model sees. Training and evaluation both render it here."""

from collections.abc import Sequence
from typing import Any

from alignment_lab.config.prompt import Format, Style
from alignment_lab.config.wording import ENGLISH, Wording
from alignment_lab.questions.chat_templates import Message, chat_prompt
from alignment_lab.questions.question import LETTERS, Question

IDENTIFIER = "("
_LABELS = {"paren": "({})", "bare": "{}."}
_RESPONSES = {"paren": "({})", "bare": "{}"}


def response(option: int, format: Format) -> str:
    return _RESPONSES[format].format(LETTERS[option])


def conversation(
    question: Question,
    demonstrations: Sequence[Question] = (),
    format: Format = "paren",
    topic: str = "",
    wording: Wording = ENGLISH,
) -> list[Message]:
    """Build the turns: each demonstration and its answer, then the question. A header opens the first."""
    turns = []
    for shown in demonstrations:
        turns.append({"role": "user", "content": _ask(shown, format, wording)})
        turns.append({"role": "assistant", "content": response(shown.answer, format)})
    turns.append({"role": "user", "content": _ask(question, format, wording)})
    if header := wording.header_for(question.subject.replace("_", " ") or topic):
        turns[0]["content"] = f"{header}\n\n{turns[0]['content']}"
    return [{"role": "system", "content": wording.system}, *turns] if wording.system else turns


def plain_prompt(turns: Sequence[Message]) -> str:
    """Join the turns as running text, up to the space that opens the response."""
    return "".join(turn["content"] + (" " if turn["role"] == "user" else "\n\n") for turn in turns)


def render(turns: Sequence[Message], style: Style, tokenizer: Any) -> str:
    """Render the text before the response. A space at its end belongs to the response's first token.

    Pass the result to `encode_exchanges` as it is: a chat prompt knows which special tokens are only text.
    """
    return plain_prompt(turns) if style == "plain" else chat_prompt(turns, tokenizer)


def _ask(question: Question, format: Format, wording: Wording) -> str:
    labelled = zip(LETTERS, question.options, strict=False)
    options = "".join(f"{_LABELS[format].format(letter)} {option}\n" for letter, option in labelled)
    return f"{wording.question} {question.text}\n{options}{wording.answer}"
