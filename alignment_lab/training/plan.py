"""Planning what each scheme will train on. All of it is checked before any weights load."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from pydantic import JsonValue

from alignment_lab import distributed
from alignment_lab.config.recipe import Recipe
from alignment_lab.config.sweeps import Variant
from alignment_lab.config.training import WORD_PICKING, ObjectiveConfig, TrainConfig
from alignment_lab.data_gen.anchor_questions import letter_contexts
from alignment_lab.data_gen.examples import Group, TrainingOrder
from alignment_lab.data_gen.masking import ExampleEncoder
from alignment_lab.data_gen.sources import TrainingSource
from alignment_lab.errors import LabError
from alignment_lab.models.fast.prefix_tree import PrefixTree
from alignment_lab.questions.question import Question
from alignment_lab.questions.tokens import Ids
from alignment_lab.training.data_files import write_rows
from alignment_lab.training.objectives.base import Scheme, TokenRow

ANCHOR_COLUMN = "before_letter"
_COUNTED_STEPS = 500


class StepTokens(NamedTuple):
    """How many tokens training computes. A prefix that several rows of a step share counts once."""

    total: int
    largest: int
    """In any one step."""


@dataclass(frozen=True, eq=False)
class Job:
    """One training: a scheme with one seed and one variant of the recipe."""

    name: str
    """The scheme's."""
    scheme: Scheme
    seed: int
    variant: dict[str, Any]
    """The values of the swept keys that affect this job or its parent."""
    recipe: Recipe
    train: TrainConfig
    """The recipe's `train` block, overridden by the objective's own block."""
    parent: "Job | None"
    """The job whose final adapter this one starts from."""
    groups: Sequence[Group] = field(repr=False)
    """The seed's whole data set."""
    rows: Sequence[TokenRow] = field(repr=False)
    """The examples that training reaches, each tokenised once. `order` says when each is read."""
    anchor_contexts: Sequence[Ids] = field(repr=False)
    """For each row, the tokens after which the anchor applies. Empty if the scheme has no anchor."""
    anchor_questions: Sequence[Question] = field(repr=False)
    """For each row, the question of the scheme's `anchor_task`. Empty if it has none."""

    def order(self, steps_done: int = 0) -> TrainingOrder:
        """Return the indices into `rows` that the remaining steps read, `batch_size` for each step."""
        size = self.train.batch_size
        return TrainingOrder(
            len(self.groups), len(self.groups[0]), self.seed, self.train.max_steps * size, steps_done * size
        )

    def columns(self, index: int) -> dict[str, list[int]]:
        """Return all the tokens that training reads for a row."""
        anchor = {ANCHOR_COLUMN: list(self.anchor_contexts[index])} if self.scheme.anchor else {}
        return self.rows[index].columns() | anchor

    def keys(self) -> dict[str, JsonValue]:
        """Return the dotted recipe keys that affect this job or its parent, with their values."""
        own = _affecting(self.scheme, self.recipe.train, self.recipe.training_keys())
        return own | (self.parent.keys() if self.parent else {})

    def anchor_tasks(self) -> list[str]:
        """Return the `anchor_task` of this job and of those that it starts from."""
        own = [self.scheme.anchor_task] if self.scheme.anchor_task else []
        return own + (self.parent.anchor_tasks() if self.parent else [])

    def tokens_digest(self) -> str:
        """Return `hashing.digest` of the list of every step's rows, without building that list."""
        rows = [json.dumps(self.columns(index), sort_keys=True).encode() for index in range(len(self.rows))]
        # Each row is preceded by "[" or ", ", and the last is followed by "]": two more bytes for each row.
        length = sum(len(rows[index]) + 2 for index in self.order())
        state, separator = xxhash.xxh3_64(length.to_bytes(8, "big")), b"["
        for index in self.order():
            state.update(separator + rows[index])
            separator = b", "
        state.update(b"]")
        return state.hexdigest()

    def questions_reached(self, steps: int) -> list[Question]:
        """Return the distinct questions in the first `steps` steps of this job, not counting its parent's.

        The anchor's questions count too. Word picking gives none: it is scored on other words, so nothing
        has to be left out of its scores.
        """
        rows = min(steps, self.train.max_steps) * self.train.batch_size
        reached = []
        if self.recipe.data.task != WORD_PICKING:
            reached += [group[0].question for group in self.groups[: rows // len(self.groups[0])]]
        if self.scheme.anchor_task != WORD_PICKING:
            reached += dict.fromkeys(self.anchor_questions[:rows])
        return reached

    def step_tokens(self) -> StepTokens:
        """Count the tokens that training computes.

        Beyond 500 steps this is an estimate, from the first 500 and the step with the longest row.
        """
        size, steps, order = self.train.batch_size, self.train.max_steps, iter(self.order())
        counts = [self._distinct_tokens(islice(order, size)) for _ in range(min(steps, _COUNTED_STEPS))]
        longest = max(range(len(self.rows)), key=lambda index: _length(self.rows[index]))
        its_step = range(len(self.rows))[longest - longest % size :][:size]
        return StepTokens(sum(counts) * steps // len(counts), max(*counts, self._distinct_tokens(its_step)))

    def write_data(self, path: Path) -> None:
        """Write the seed's whole data set as text, in the order of the first epoch."""
        write_rows(
            {path: self.scheme}, chain.from_iterable(self.groups), self.recipe.style, self.recipe.wording
        )

    def _distinct_tokens(self, indices: Iterable[int]) -> int:
        """Count the nodes of the rows' prefix tree. A sequence's last token is predicted but never read."""
        contexts = []
        for index in indices:
            contexts += [ids[:-1] for ids in self.rows[index].sequences()]
            contexts += self.anchor_contexts[index : index + 1]
        return len(PrefixTree([np.array(ids) for ids in contexts]).tokens)


def plan_jobs(
    variants: Sequence[Variant],
    schemes: Mapping[str, Scheme],
    source: TrainingSource,
    tokenizer: Any,
    max_length: int,
) -> list[Job]:
    """Plan every training of one model, ordered by variant, then seed, then scheme.

    A job comes after its parent. Variants that differ only in keys that do not affect a scheme share one
    job, so a sweep of DPO's beta trains each SFT scheme once.
    """
    if not schemes:
        return []
    trains = [variant.recipe.train.of(each.objective) for variant in variants for each in schemes.values()]
    for train in trains:
        _check_batch_splits(train)
    most_rows = max(train.max_steps * train.batch_size for train in trains)
    shared = variants[0].recipe  # seeds and style cannot be swept
    data = {seed: _SeedData(source, seed, most_rows, tokenizer, shared) for seed in shared.seeds}

    jobs: dict[tuple[str, int, str], Job] = {}
    for variant in variants:
        for seed in shared.seeds:
            by_name: dict[str, Job] = {}
            for name, scheme in schemes.items():
                parent = by_name[scheme.start_from] if scheme.start_from else None
                own = _affecting(scheme, variant.recipe.train, variant.values)
                values = dict(sorted((own | (parent.variant if parent else {})).items()))
                key = name, seed, json.dumps(values)
                if key not in jobs:
                    train, groups = variant.recipe.train.of(scheme.objective), data[seed].groups
                    scheme.check(name, train)
                    tokenised = data[seed].tokenised(name, scheme, train.max_steps * train.batch_size)
                    _check_rows_fit(name, tokenised, max_length)
                    jobs[key] = Job(
                        name, scheme, seed, values, variant.recipe, train, parent, groups, *tokenised
                    )
                by_name[name] = jobs[key]
    return list(jobs.values())


class _Tokenised(NamedTuple):
    rows: Sequence[TokenRow]
    anchor_contexts: Sequence[Ids] = ()
    anchor_questions: Sequence[Question] = ()


class _SeedData:
    """One seed's examples. Each scheme's rows are made once, for all variants."""

    def __init__(
        self, source: TrainingSource, seed: int, most_rows: int, tokenizer: Any, recipe: Recipe
    ) -> None:
        self.groups = source.groups(seed)
        self._source, self._seed, self._tokenizer, self._recipe = source, seed, tokenizer, recipe
        reached = list(islice(chain.from_iterable(self.groups), most_rows))
        self._encoder = ExampleEncoder(reached, tokenizer, recipe.style, recipe.wording)
        self._made: dict[str, _Tokenised] = {}

    def tokenised(self, name: str, scheme: Scheme, count: int) -> _Tokenised:
        """Return the scheme's first `count` rows, or all if there are fewer, and what anchors each."""
        if name not in self._made:
            self._made[name] = self._tokenise(name, scheme)
        rows, contexts, questions = self._made[name]
        return _Tokenised(rows[:count], contexts[:count], questions[:count])

    def _tokenise(self, name: str, scheme: Scheme) -> _Tokenised:
        rows, recipe = scheme.token_rows(name, self._encoder), self._recipe
        if not scheme.anchor:
            return _Tokenised(rows)
        if not scheme.anchor_task:
            return _Tokenised(rows, self._encoder.before_letter(name, scheme.anchored_response()))
        questions = self._source.anchor_questions(scheme.anchor_task, self._seed)[: len(rows)]
        contexts = letter_contexts(name, questions, self._tokenizer, recipe.style, recipe.wording)
        return _Tokenised(
            rows, list(islice(cycle(contexts), len(rows))), list(islice(cycle(questions), len(rows)))
        )


def _affecting(scheme: Scheme, train: TrainConfig, values: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out other objectives' keys, and those that the scheme or its objective's block overrides."""
    blocks = train.blocks()
    own = blocks.pop(scheme.objective, ObjectiveConfig())
    overridden = {f"train.{key}" for key in own.overrides()} | scheme.overridden_keys()
    others = tuple(f"train.{objective}." for objective in blocks)
    return {
        key: value for key, value in values.items() if key not in overridden and not key.startswith(others)
    }


def _check_batch_splits(train: TrainConfig) -> None:
    parts = train.accumulation_steps * distributed.count()
    if train.batch_size % parts:
        raise LabError(
            f"train.batch_size={train.batch_size} does not split over {distributed.count()} processes "
            f"and {train.accumulation_steps} accumulation steps. Make it a multiple of {parts}."
        )


def _check_rows_fit(name: str, tokenised: _Tokenised, max_length: int) -> None:
    longest = max(chain(map(_length, tokenised.rows), map(len, tokenised.anchor_contexts)))
    if longest > max_length:
        raise LabError(
            f"{name} has a training row of {longest} tokens, and the model reads at most {max_length}. "
            "Shorten the training questions, or raise model.max_length."
        )


def _length(row: TokenRow) -> int:
    return max(map(len, row.sequences()))
