"""What each scheme will train on, worked out and checked before any weights load."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from alignment_lab import distributed
from alignment_lab.config.recipe import AdapterConfig, TrainConfig
from alignment_lab.config.sweeps import Variant
from alignment_lab.contenders import Contender
from alignment_lab.data_gen.examples import Example
from alignment_lab.data_gen.masking import TokenRow, token_rows
from alignment_lab.data_gen.schemes import Scheme
from alignment_lab.errors import LabError
from alignment_lab.hashing import digest


@dataclass(frozen=True)
class Job:
    """One scheme with one seed."""

    contender: Contender
    scheme: Scheme
    seed: int
    rows: list[TokenRow]
    """In training order: `batch_size` for each step."""
    train: TrainConfig
    lora: AdapterConfig
    parent: Contender | None = None
    """Whose final adapter it starts from."""

    @property
    def label(self) -> str:
        return self.contender.label

    def after(self, steps: int) -> "Job":
        """What is left to do."""
        train = self.train.model_copy(update={"max_steps": self.train.max_steps - steps})
        return replace(self, rows=self.rows[steps * train.batch_size :], train=train)

    def identity(self) -> dict[str, Any]:
        """What a stored adapter must match besides the recipe's keys: the content of the files it names."""
        return {"scheme": self.scheme.model_dump(mode="json"), "training tokens": digest(self.rows)}


def plan_jobs(
    variant: Variant,
    schemes: Mapping[str, Scheme],
    seed: int,
    groups: Sequence[list[Example]],
    tokenizer: Any,
    max_length: int,
) -> list[Job]:
    recipe = variant.recipe
    jobs: dict[str, Job] = {}
    for name, scheme in schemes.items():
        train = recipe.train.of(scheme.objective)
        if train.batch_size % (parts := train.accumulation_steps * distributed.count()):
            raise LabError(
                f"train.batch_size={train.batch_size} does not split over {distributed.count()} processes "
                f"and {train.accumulation_steps} accumulation steps. Make it a multiple of {parts}."
            )
        examples = in_training_order(groups, train.max_steps * train.batch_size, seed)
        rows = token_rows(name, scheme, examples, tokenizer, recipe.style)
        if (longest := max(len(ids) for row in rows for ids in sequences_of(row))) > max_length:
            raise LabError(
                f"{name} has a training row of {longest} tokens, and the model reads {max_length}. "
                "Shorten the training questions, or raise model.max_length."
            )
        parent = jobs[scheme.start_from].contender if scheme.start_from else None
        values = dict(sorted((variant.of(scheme) | (parent.variant if parent else {})).items()))
        jobs[name] = Job(Contender(name, seed, values), scheme, seed, rows, train, recipe.lora, parent)
    return list(jobs.values())


def in_training_order(groups: Sequence[list[Example]], rows: int, seed: int) -> list[Example]:
    """The data set's own order, then further epochs that shuffle whole groups."""
    rng = random.Random(f"epochs {seed}")
    examples = [example for group in groups[:rows] for example in group]
    while len(examples) < rows:
        examples += [example for group in rng.sample(groups, len(groups)) for example in group]
    return examples[:rows]


def sequences_of(row: TokenRow) -> list[list[int]]:
    """The whole sequences of a row: one for SFT, two for DPO."""
    if "input_ids" in row:
        return [row["input_ids"]]
    return [row["prompt_ids"] + row[side] for side in ("chosen_ids", "rejected_ids")]
