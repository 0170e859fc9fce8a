"""The questions that a study trains on: generated ones, or those of a task or a user's file."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

from alignment_lab.config.recipe import Recipe
from alignment_lab.config.training import WORD_PICKING
from alignment_lab.data_gen.anchor_questions import in_anchor_order, load_anchor_questions
from alignment_lab.data_gen.examples import Group, in_groups
from alignment_lab.data_gen.word_picking import generate, read_templates, split_words
from alignment_lab.errors import LabError
from alignment_lab.hashing import digest
from alignment_lab.questions.overlap import all_hashes, without
from alignment_lab.questions.question import Question
from alignment_lab.questions.sampling import stratified_order
from alignment_lab.questions.tasks import is_shipped, load_task, load_training_split

_HELD_OUT_SHARE = 5  # at most one question in five is held out


class TrainingSource:
    """Supplies the training questions that a recipe's `data` block asks for."""

    def __init__(self, recipe: Recipe) -> None:
        self._data, self._folder = recipe.data, recipe.eval.data_for(recipe.data.task)
        self._eval = recipe.eval
        self._anchor_pools: dict[str, list[Question]] = {}
        self._file_options = recipe.eval.model_dump(include={"columns", "answer_base", "encoding"})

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
        as_asked = all_hashes(replace(each, instruction="") for each in self._pool)
        return {
            "training questions": digest(sorted(as_asked)),
            "order of the training questions": _content_digest(self._pool),
        }

    def anchor_questions(self, task: str, seed: int) -> list[Question]:
        """Return the questions of a scheme's `anchor_task`, in the order in which a seed reads them."""
        return in_anchor_order(self._anchor_pool(task), seed)

    def anchor_digests(self, tasks: Iterable[str]) -> dict[str, str]:
        """Return a named digest of each anchor task's questions. It is the same for every seed."""
        return {f"anchor questions of {task}": _content_digest(self._anchor_pool(task)) for task in tasks}

    def _anchor_pool(self, task: str) -> list[Question]:
        if task not in self._anchor_pools:
            self._anchor_pools[task] = load_anchor_questions(
                task, self._eval.data_for(task), word_picking=self._data, **self._file_options
            )
        return self._anchor_pools[task]

    @cached_property
    def _pool(self) -> list[Question]:
        """The questions to train on. Adding a seed or a scored task changes neither them nor any adapter."""
        data, task = self._data, load_task(self._data.task, self._folder, **self._file_options)
        pool = self._trainable(task.questions)[: data.questions]
        for question in pool:
            if data.counterbalance and len(question.options) != data.options:
                raise LabError(
                    f"data.task: question {question.id} has {len(question.options)} options, and "
                    f"counterbalancing needs data.options={data.options} in each. Change that key, or set "
                    "data.counterbalance=false."
                )
        return [replace(question, subject=question.subject or task.topic) for question in pool]

    def _trainable(self, test_split: Sequence[Question]) -> list[Question]:
        """Return all the questions that may be trained on, in a fixed stratified order."""
        data = self._data
        if data.split_test:
            return self._less_held_out(test_split)
        training_split = load_training_split(data.task, self._folder, **self._file_options)
        if training_split is None and is_shipped(data.task):
            raise LabError(
                f"data.task: {data.task} has no training split, and training on its test questions would "
                "spoil it as a benchmark. Choose a task that has one, such as openbookqa. Or set "
                "data.split_test=true to train on some test questions and score only the others."
            )
        if training_split is None:
            return self._less_held_out(test_split)
        unseen = without(training_split, test_split)
        if not unseen:
            raise LabError(
                f"data.task: every training question of {data.task} is also a test question. Give it other "
                "training questions, or set data.split_test=true to train on some and score the others."
            )
        return stratified_order(unseen, "training")

    def _less_held_out(self, questions: Sequence[Question]) -> list[Question]:
        """Hold out a fifth of the questions for scoring, at most `data.test_questions`. Return the rest."""
        order = stratified_order(questions, "training")
        held_out = min(self._data.test_questions, -(-len(order) // _HELD_OUT_SHARE))
        rest = without(order[held_out:], order[:held_out])
        if not rest:
            raise LabError(
                f"data.task: {self._data.task} has too few questions to train on some and score others. "
                "Add questions, or set data.test_questions=0 and score another task."
            )
        return rest


def _content_digest(questions: Iterable[Question]) -> str:
    return digest([(each.text, each.options, each.answer, each.subject) for each in questions])
