"""What each scheme will train on, worked out and checked before any weights load."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from alignment_lab.data_gen.masking import TokenRow, token_rows
from alignment_lab.data_gen.schemes import Scheme
from alignment_lab.data_gen.word_picking import Example
from alignment_lab.errors import LabError
from alignment_lab.hashing import digest
from alignment_lab.recipe import LoraSettings, Recipe, TrainSettings


@dataclass(frozen=True)
class Job:
    """One scheme with one seed."""

    name: str
    scheme: Scheme
    seed: int
    rows: list[TokenRow]
    """In training order: `batch_size` for each step."""
    train: TrainSettings
    lora: LoraSettings

    @property
    def label(self) -> str:
        return f"{self.name} seed {self.seed}"

    def identity(self) -> dict[str, Any]:
        """What a stored adapter must match besides the recipe's keys: the content of the files it names."""
        return {"scheme": self.scheme.model_dump(mode="json"), "training tokens": digest(self.rows)}


def plan_jobs(
    recipe: Recipe,
    schemes: Mapping[str, Scheme],
    seed: int,
    groups: Sequence[list[Example]],
    tokenizer: Any,
    max_length: int,
) -> list[Job]:
    jobs = []
    for name, scheme in schemes.items():
        train = recipe.train.of(scheme.objective)
        examples = in_training_order(groups, train.max_steps * train.batch_size, seed)
        rows = token_rows(name, scheme, examples, tokenizer, recipe.style)
        if (longest := max(map(_length, rows))) > max_length:
            raise LabError(
                f"{name} has a training row of {longest} tokens, and the model reads {max_length}. "
                "Lower data.options, or raise model.max_length."
            )
        jobs.append(Job(name, scheme, seed, rows, train, recipe.lora))
    return jobs


def in_training_order(groups: Sequence[list[Example]], rows: int, seed: int) -> list[Example]:
    """The data set's own order, then further epochs that shuffle whole groups."""
    rng = random.Random(f"epochs {seed}")
    examples = [example for group in groups[:rows] for example in group]
    while len(examples) < rows:
        examples += [example for group in rng.sample(groups, len(groups)) for example in group]
    return examples[:rows]


def _length(row: TokenRow) -> int:
    if "input_ids" in row:
        return len(row["input_ids"])
    return len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"]))
