"""Rendering turns in a model's chat template, up to the place where its answer begins."""

import re
from collections.abc import Sequence
from datetime import datetime
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from jinja2 import TemplateError

from alignment_lab.errors import LabError
from alignment_lab.questions.special_tokens import ChatPrompt, special_tokens

Message = dict[str, str]

_ANSWER_MARK = "\ufdd3"  # a noncharacter, to find where a template puts the answer
# Some templates print today's date, which would make yesterday's scores irreproducible.
_FIXED_CLOCK = SimpleNamespace(now=lambda: datetime(2025, 1, 1))
_OPEN_THINKING = re.compile(r"([<\[])([\w:]*(?:think|thought|reasoning)\w*[>\]])\s*\Z", re.IGNORECASE)
_EMPTY_THINKING = re.compile(r"\s*<think>\s*</think>\s*")


def chat_prompt(turns: Sequence[Message], tokenizer: Any) -> ChatPrompt:
    """Render the template's generation prompt, with thinking off or closed, up to the answer."""
    if not tokenizer.chat_template:
        raise LabError(f"{tokenizer.name_or_path} has no chat template. Use the plain style.")
    escape = special_tokens(tokenizer).escape
    texts = [(turn["role"], escape(turn["content"])) for turn in turns] + [("assistant", _ANSWER_MARK)]
    last_line = texts[-2][1].strip().rpartition("\n")[2]
    faults = []
    for as_parts in (False, True):  # some multimodal templates read only a list of typed parts
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
            for role, text in texts
        ]
        try:
            generation = _apply_template(tokenizer, messages[:-1], add_generation_prompt=True)
            finished, answer, _ = _apply_template(tokenizer, messages).rpartition(_ANSWER_MARK)
        except (TemplateError, TypeError, ValueError) as error:
            faults.append(f"fails: {error}")
            continue
        # A template that reads only strings prints a list of parts as Python would.
        if answer and last_line in generation and not finished.endswith("'text': '"):
            if texts[0][0] == "system" and texts[0][1] not in generation:
                raise LabError(
                    f"The chat template of {tokenizer.name_or_path} drops system prompts. Move that text "
                    "to the prompt file's header."
                )
            return ChatPrompt.from_escaped(_up_to_answer(generation, finished, str(tokenizer.chat_template)))
        faults.append("drops questions" if answer else "drops responses")
    remedy = "Move the system prompt to the header, or use" if texts[0][0] == "system" else "Use"
    raise LabError(f"The chat template of {tokenizer.name_or_path} {faults[0]}. {remedy} the plain style.")


def _apply_template(tokenizer: Any, messages: Sequence[object], add_generation_prompt: bool = False) -> str:
    # transformers passes a template nothing but plain data, so a function for the date cannot be an argument.
    with patch("transformers.utils.chat_template_utils.datetime", _FIXED_CLOCK):
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt, enable_thinking=False
        )


def _up_to_answer(generation: str, finished: str, template: str) -> str:
    """Extend the generation prompt with what a finished turn has between it and the answer.

    That may be a space (Mistral), the header of the final channel (gpt-oss), or the end of a thinking block.
    """
    between = finished[len(generation) :] if finished.startswith(generation) else ""
    # Qwen3-Instruct never thinks and has no switch for it, yet its finished turns hold an empty block.
    if _EMPTY_THINKING.fullmatch(between) and "enable_thinking" not in template:
        between = ""
    prompt = generation + between
    if opened := _OPEN_THINKING.search(prompt[-64:]):
        return f"{prompt}{opened[1]}/{opened[2]}\n\n"
    return prompt
