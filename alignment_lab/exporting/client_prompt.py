"""A calibrator's prompt as plain strings and token ids, which any client can use without our code."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

from alignment_lab.calibration.calibrator import WHOLE_TASK, MeantFor
from alignment_lab.errors import LabError
from alignment_lab.questions.prompts import IDENTIFIER, conversation, render
from alignment_lab.questions.question import LETTERS, Question
from alignment_lab.questions.tokens import answer_tokens, encode_exchanges

_QUESTION, _FIRST, _SECOND = "{question}", "{first option}", "{second option}"
_USUAL_OPTIONS = 4


@dataclass(frozen=True)
class ClientPrompt:
    """The text is `before`, the question, `between`, a line for each option, and `after`."""

    before: str
    between: str
    label: str
    """What begins an option's line, with {} for its letter."""
    after: str
    """It ends just before the letter's token."""
    encoding: dict[str, bool]
    """The tokenizer's keywords."""
    letter_ids: list[int]
    letter_tokens: list[str]
    shots: int

    @classmethod
    def of(cls, meant_for: MeantFor, tokenizer: Any) -> Self:
        paths = _foldable_paths(meant_for, tokenizer)
        question = Question("", _QUESTION, (_FIRST, _SECOND), 0)
        shown = meant_for.demonstrations.get(WHOLE_TASK, [])[: meant_for.shots]
        turns = conversation(
            question.with_instruction(meant_for.task_instruction()),
            shown,
            meant_for.format,
            meant_for.topic,
            meant_for.wording,
        )
        text = render(turns, meant_for.style, tokenizer)
        ending, encoding = _up_to_letter(text, paths[0][:-1], meant_for, tokenizer)
        before, _, rest = ending.rpartition(_QUESTION)
        between, _, label = rest.partition(_FIRST)[0].rpartition("\n")
        ids = [path[-1] for path in paths]
        return cls(
            before,
            between + "\n",
            label.replace(LETTERS[0], "{}"),
            rest.partition(f"{_SECOND}\n")[2],
            encoding,
            ids,
            tokenizer.convert_ids_to_tokens(ids),
            len(shown),
        )

    def text(self, question: str, options: Sequence[str]) -> str:
        lines = (
            f"{self.label.format(letter)}{option}\n" for letter, option in zip(LETTERS, options, strict=False)
        )
        return self.before + question + self.between + "".join(lines) + self.after


def _foldable_paths(meant_for: MeantFor, tokenizer: Any) -> list[tuple[int, ...]]:
    """List the tokens of the first letters that differ in their last token alone.

    Only those share one softmax, in which dividing the logits by T is what the calibrator does.
    """
    paths = answer_tokens(tokenizer, meant_for.format, meant_for.style, meant_for.wording).paths
    alike = list(takewhile(lambda path: path[:-1] == paths[0][:-1], paths))
    if len(alike) < (meant_for.options or _USUAL_OPTIONS):
        first, other = (tokenizer.convert_ids_to_tokens(list(paths[at])) for at in (0, len(alike)))
        raise LabError(
            f"The tokenizer spells the answer A as {first} and {LETTERS[len(alike)]} as {other}, so the "
            "letters are not read at one position, and no temperature in the weights would be exact. "
            "Run calibrate with the other --format or --style, and export that calibrator."
        )
    return alike


def _up_to_letter(
    text: str, stem: tuple[int, ...], meant_for: MeantFor, tokenizer: Any
) -> tuple[str, dict[str, bool]]:
    """Find the text and the keywords with which the tokenizer gives just the tokens before the letter."""
    answer = f"{IDENTIFIER}A)" if meant_for.format == "paren" else "A"
    (exchange,) = encode_exchanges(tokenizer, [(text, answer)], meant_for.style)
    for adds_bos in (True, False):
        encoding = {"add_special_tokens": adds_bos, "split_special_tokens": meant_for.style == "plain"}
        for ending in (text + IDENTIFIER, text.rstrip(" "), str(text)):
            if tokenizer.encode(ending, **encoding) == [*exchange.prompt, *stem]:
                return ending, encoding
    raise LabError(
        "The tokenizer does not encode the prompt alone as it does with the answer after it, so a client "
        "could not repeat it. Run calibrate with the other --format or --style, and export that calibrator."
    )
