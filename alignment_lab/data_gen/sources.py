"""The questions that a study trains on: generated ones, or those of a task or a user's file."""

import random
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import islice

from alignment_lab.config.recipe import Recipe
from alignment_lab.config.training import WORD_PICKING
from alignment_lab.data_gen.examples import Group, in_groups
from alignment_lab.data_gen.word_picking import generate, read_templates, split_words
from alignment_lab.errors import LabError
from alignment_lab.hashing import digest
from alignment_lab.questions.overlap import all_hashes, without
from alignment_lab.questions.question import Question
from alignment_lab.questions.sampling import stratified_order
from alignment_lab.questions.tasks import load_task

_RESERVED_SHARE = 5  # at most one question in five is kept back


class TrainingSource:
    """Supplies the training questions that a recipe's `data` block asks for."""

    def __init__(self, recipe: Recipe) -> None:
        self._data, self._folder = recipe.data, recipe.eval.data_for(recipe.data.task)

    def groups(self, seed: int) -> list[Group]:
        """Return a seed's data set, in the order of the first epoch."""
        rng = random.Random(f"train {seed}")
        questions: Iterable[Question]
        if self._data.task == WORD_PICKING:
            questions = islice(generate(self._data, "train", rng), self._data.questions)
        else:
            questions = rng.sample(self._pool, len(self._pool))
        return in_groups(questions, self._data.rotations, rng, seed)

    def digests(self) -> dict[str, str]:
        """Return named digests of the data's content. They are the same for every seed."""
        if self._data.task == WORD_PICKING:
            return {
                "word list": digest(split_words(self._data.words)),
                "wordings": digest(read_templates(self._data.templates).model_dump()),
            }
        content = [(each.text, each.options, each.answer, each.subject) for each in self._pool]
        return {"training questions": digest(content)}

    def hashes(self) -> list[str]:
        """Return the hashes of all questions that training may reach. Word picking needs none."""
        return [] if self._data.task == WORD_PICKING else sorted(all_hashes(self._pool))

    @cached_property
    def _pool(self) -> list[Question]:
        """The questions to train on. Adding a seed or a scored task changes neither them nor any adapter."""
        data, task = self._data, load_task(self._data.task, self._folder)
        order = stratified_order(task.questions, "training")
        reserved = min(data.test_questions, -(-len(order) // _RESERVED_SHARE))
        pool = without(order[reserved:], order[:reserved])[: data.questions]
        if not pool:
            raise LabError(f"data.task: {data.task} has too few questions to train on some and score others.")
        for question in pool:
            if data.counterbalance and len(question.options) != data.options:
                raise LabError(
                    f"data.task: question {question.id} has {len(question.options)} options, and "
                    f"counterbalancing needs data.options={data.options} in each. Change that key, or set "
                    "data.counterbalance=false."
                )
        return [replace(question, subject=question.subject or task.topic) for question in pool]
