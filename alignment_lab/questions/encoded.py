"""An eval set, rendered and encoded once for the base model and all its checkpoints."""

from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.errors import LabError
from alignment_lab.hashing import digest
from alignment_lab.questions.eval_sets import Checks, EvalSet
from alignment_lab.questions.prompts import conversation, render, response
from alignment_lab.questions.question import Question, Task
from alignment_lab.questions.tokens import AnswerTokens, answer_tokens, encode

_ENCODE_BATCH = 512


@dataclass(frozen=True, slots=True)
class EncodedQuestion:
    question: Question
    prompt: str
    ids: NDArray[np.int32]
    shots: int
    """How many demonstrations fitted."""


@dataclass(frozen=True, eq=False)
class EncodedEvalSet:
    eval_set: EvalSet
    items: tuple[EncodedQuestion, ...]
    skipped: tuple[str, ...]
    """The ids of questions that are too long even with no demonstration."""
    answers: AnswerTokens
    is_subset: bool = False

    @property
    def checks(self) -> Checks:
        """A subset has none, so the checkpoints before the last are only scored."""
        return Checks() if self.is_subset else self.eval_set.checks

    @property
    def task(self) -> Task:
        return self.eval_set.task

    @property
    def prompt(self) -> PromptConfig:
        return self.eval_set.prompt

    def only(self, ids: Collection[str]) -> "EncodedEvalSet":
        items = tuple(item for item in self.items if item.question.id in ids)
        skipped = tuple(name for name in self.skipped if name in ids)
        return replace(self, items=items, skipped=skipped, is_subset=True)

    def parts(self, size: int) -> list["EncodedEvalSet"]:
        """Split into parts to score one by one. A subject stays together, as its prompts share a prefix."""
        items = sorted(self.items, key=lambda item: item.question.subject)
        return [replace(self, items=tuple(items[at : at + size])) for at in range(0, len(items), size)]

    @cached_property
    def digest(self) -> str:
        """A digest of the questions and their token ids. Stored predictions are named after it."""
        questions = [item.question for item in self.items]
        return digest(
            [self.task.name, self.task.partial, astuple(self.prompt), self.skipped, astuple(self.answers)],
            [[q.id, q.text, q.options, q.answer, q.subject] for q in questions],
            *(item.ids.tobytes() for item in self.items),
        )


def encode_eval_set(eval_set: EvalSet, tokenizer: Any, max_length: int) -> EncodedEvalSet:
    """Render and encode every prompt. A long one loses its last demonstrations, and is never cut."""
    task, prompt, shown = eval_set.task, eval_set.prompt, eval_set.shown_before
    answers = answer_tokens(tokenizer, prompt.format, prompt.style, task.wording)
    searches = [_Search(question, shown(question)[: prompt.shots]) for question in task.questions]
    waiting = searches
    while waiting := [search for search in waiting if not search.is_over]:
        for start in range(0, len(waiting), _ENCODE_BATCH):
            batch = waiting[start : start + _ENCODE_BATCH]
            turns = [
                conversation(each.question, each.shown[: each.shots], prompt.format, task.topic, task.wording)
                for each in batch
            ]
            texts = [render(turn, prompt.style, tokenizer) for turn in turns]
            for search, text, ids in zip(
                batch, texts, _prompt_ids(texts, prompt, answers, tokenizer), strict=True
            ):
                room = max_length + 1 - max(map(len, answers.paths[: len(search.question.options)]))
                search.take(text, ids, room)
    if not (items := tuple(search.best for search in searches if search.best)):
        raise LabError(
            f"No question of {task.name} fits in {max_length} tokens. Raise the maximum length, "
            "or use a model with a longer context."
        )
    return EncodedEvalSet(
        eval_set, items, tuple(each.question.id for each in searches if not each.best), answers
    )


class _Search:
    """Finds the most demonstrations that fit before one question. It tries all of them first."""

    def __init__(self, question: Question, shown: tuple[Question, ...]) -> None:
        self.question, self.shown = question, shown
        self.shots, self._too_many = len(shown), len(shown) + 1
        self.best: EncodedQuestion | None = None

    @property
    def is_over(self) -> bool:
        return self._fewest_untried == self._too_many

    @property
    def _fewest_untried(self) -> int:
        return self.best.shots + 1 if self.best else 0

    def take(self, text: str, ids: NDArray[np.int32], room: int) -> None:
        """Take the prompt with `shots` demonstrations, and guess from its length how many to try next."""
        if len(ids) <= room:
            self.best = EncodedQuestion(self.question, text.rstrip(" "), ids, self.shots)
        else:
            self._too_many = self.shots
        guess = (self.shots + 1) * room // len(ids) - 1
        self.shots = min(max(guess, self._fewest_untried), self._too_many - 1)


def _prompt_ids(
    texts: Sequence[str], prompt: PromptConfig, answers: AnswerTokens, tokenizer: Any
) -> list[NDArray[np.int32]]:
    """Encode each prompt with an answer after it, as it would be in running text, and cut the answer off."""
    answer = response(0, prompt.format)
    encoded = encode(tokenizer, [(text, answer) for text in texts], prompt.style)["input_ids"]
    size = len(answers.ending)
    for text, ids in zip(texts, encoded, strict=True):
        if tuple(ids[-size:]) != answers.ending:
            raise LabError(
                f"The tokenizer of {tokenizer.name_or_path} spells the answer differently after the prompt "
                f"that ends {text[-80:]!r}, so its letters cannot be read. Use the other style."
            )
    return [np.array(ids[: 1 - size], dtype=np.int32) for ids in encoded]
