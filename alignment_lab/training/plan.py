"""Planning what each scheme will train on. All of it is checked before any weights load."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from pydantic import JsonValue

from alignment_lab import distributed
from alignment_lab.config.recipe import Recipe
from alignment_lab.config.sweeps import Variant
from alignment_lab.config.training import WORD_PICKING, TrainConfig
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

    def order(self, steps_done: int = 0) -> TrainingOrder:
        """Return the indices into `rows` that the remaining steps read, `batch_size` for each step."""
        size = self.train.batch_size
        return TrainingOrder(
            len(self.groups), len(self.groups[0]), self.seed, self.train.max_steps * size, steps_done * size
        )

    def columns(self, index: int) -> dict[str, list[int]]:
        """Return a row as the trainer's data set holds it."""
        anchor = {ANCHOR_COLUMN: list(self.anchor_contexts[index])} if self.scheme.anchor else {}
        return self.rows[index].columns() | anchor

    def keys(self) -> dict[str, JsonValue]:
        """Return the dotted recipe keys that affect this job or its parent, with their values."""
        own = _affecting(self.scheme, self.recipe.train, self.recipe.training_keys())
        return own | (self.parent.keys() if self.parent else {})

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

        Word picking gives none: it is scored on other words, so nothing has to be left out of its scores.
        """
        if self.recipe.data.task == WORD_PICKING:
            return []
        rows = min(steps, self.train.max_steps) * self.train.batch_size
        return [group[0].question for group in self.groups[: rows // len(self.groups[0])]]

    def step_tokens(self) -> StepTokens:
        """Count the tokens that training computes.

        Beyond 500 steps this is an estimate, from the first 500 and the step with the longest row.
        """
        size, steps, order = self.train.batch_size, self.train.max_steps, iter(self.order())
        counts = [
            _distinct_tokens([self.rows[index] for index in islice(order, size)])
            for _ in range(min(steps, _COUNTED_STEPS))
        ]
        longest = max(range(len(self.rows)), key=lambda index: _length(self.rows[index]))
        its_step = self.rows[longest - longest % size :][:size]
        return StepTokens(sum(counts) * steps // len(counts), max(*counts, _distinct_tokens(its_step)))

    def write_data(self, path: Path) -> None:
        """Write the seed's whole data set as text, in the order of the first epoch."""
        write_rows(
            {path: self.scheme}, chain.from_iterable(self.groups), self.recipe.style, self.recipe.wording
        )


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
    data = {seed: _SeedData(source.groups(seed), most_rows, tokenizer, shared) for seed in shared.seeds}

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
                    rows, contexts = data[seed].tokenised(name, scheme, train.max_steps * train.batch_size)
                    _check_rows_fit(name, rows, max_length)
                    jobs[key] = Job(
                        name, scheme, seed, values, variant.recipe, train, parent, groups, rows, contexts
                    )
                by_name[name] = jobs[key]
    return list(jobs.values())


class _SeedData:
    """One seed's examples. Each scheme's rows are made once, for all variants."""

    def __init__(self, groups: list[Group], most_rows: int, tokenizer: Any, recipe: Recipe) -> None:
        self.groups = groups
        reached = list(islice(chain.from_iterable(groups), most_rows))
        self._encoder = ExampleEncoder(reached, tokenizer, recipe.style, recipe.wording)
        self._made: dict[str, tuple[Sequence[TokenRow], Sequence[Ids]]] = {}

    def tokenised(self, name: str, scheme: Scheme, count: int) -> tuple[Sequence[TokenRow], Sequence[Ids]]:
        """Return the scheme's first `count` rows, or all if there are fewer, and their anchor contexts."""
        if name not in self._made:
            self._made[name] = (
                scheme.token_rows(name, self._encoder),
                self._encoder.before_letter(name, scheme.anchored_response()) if scheme.anchor else [],
            )
        rows, contexts = self._made[name]
        return rows[:count], contexts[:count]


def _affecting(scheme: Scheme, train: TrainConfig, values: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out other objectives' keys, and those that the scheme or its objective's block overrides."""
    blocks = train.blocks()
    own = blocks.pop(scheme.objective)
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


def _check_rows_fit(name: str, rows: Sequence[TokenRow], max_length: int) -> None:
    longest = max(map(_length, rows))
    if longest > max_length:
        raise LabError(
            f"{name} has a training row of {longest} tokens, and the model reads at most {max_length}. "
            "Shorten the training questions, or raise model.max_length."
        )


def _length(row: TokenRow) -> int:
    return max(map(len, row.sequences()))


def _distinct_tokens(rows: Sequence[TokenRow]) -> int:
    """Count the nodes of the rows' prefix tree. A sequence's last token is predicted but never read."""
    return len(PrefixTree([np.array(ids[:-1]) for row in rows for ids in row.sequences()]).tokens)
