"""Arranging contexts as padded batches, which may begin where a prefix that they share ends."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from alignment_lab.models.fast.prefix_tree import Ints, PrefixTree, common_length


@dataclass(frozen=True)
class Branch:
    """A sequence of tokens, with some contexts that are prefixes of it."""

    tokens: Ints
    contexts: Ints
    lengths: Ints
    """The length of each of those contexts."""


@dataclass(frozen=True)
class Batch:
    """Branches that go through the model together, padded on the right, where a causal model cannot look."""

    tokens: Ints
    is_real: NDArray[np.bool_]
    """(B, T): false for padding."""
    contexts: Ints
    """The contexts that end in this batch."""
    places: tuple[Ints, Ints]
    """The row and the column at which each of them ends."""


def branches_of(contexts: Sequence[Ints]) -> list[Branch]:
    """Put each context on one branch. No branch is a prefix of another, and they come depth first."""
    lengths = np.array([len(context) for context in contexts])
    return [Branch(contexts[each[-1]], each, lengths[each]) for each in PrefixTree(contexts).branches()]


def trunk_of(branches: Sequence[Branch]) -> Branch:
    """Return the prefix that these branches share, with the contexts that end in it."""
    length = common_length(branches[0].tokens, branches[-1].tokens)
    contexts = np.concatenate([branch.contexts for branch in branches])
    lengths = np.concatenate([branch.lengths for branch in branches])
    return Branch(branches[0].tokens[:length], contexts[lengths <= length], lengths[lengths <= length])


def find_forks(
    branches: list[Branch], start: int, least_saving: int
) -> tuple[list[list[Branch]], list[Branch]]:
    """Return the groups whose trunk, from `start` on, saves over `least_saving` tokens, and the rest."""
    forks, rest, undecided = [], [], [branches]
    while undecided:
        group = undecided.pop()
        shared = common_length(group[0].tokens, group[-1].tokens)
        if len(group) == 1:
            rest += group
        elif (shared - start) * (len(group) - 1) > least_saving:
            forks.append(group)
        else:
            undecided += _split_at(group, shared)
    return forks, rest


def _split_at(branches: list[Branch], position: int) -> list[list[Branch]]:
    return [list(group) for _, group in groupby(branches, lambda branch: branch.tokens[position])]


def batches_of(branches: list[Branch], start: int, budget: int, most_rows: int) -> Iterator[Batch]:
    """Batch the branches' tokens from `start` on, at most `budget` at a time unless one row is longer."""
    longest_first = sorted(branches, key=lambda branch: -len(branch.tokens))
    done = 0
    while done < len(branches):
        width = len(longest_first[done].tokens) - start
        rows = max(1, min(budget // width, most_rows))
        yield batch_of(longest_first[done : done + rows], start)
        done += rows


def batch_of(branches: list[Branch], start: int) -> Batch:
    """Pad the branches' tokens from `start` on. Contexts that end before then are left out."""
    widths = np.array([len(branch.tokens) - start for branch in branches])
    is_real = np.arange(widths.max()) < widths[:, None]
    tokens = np.zeros(is_real.shape, dtype=int)
    tokens[is_real] = np.concatenate([branch.tokens[start:] for branch in branches])
    contexts = np.concatenate([branch.contexts for branch in branches])
    rows = np.repeat(np.arange(len(branches)), [len(branch.contexts) for branch in branches])
    columns = np.concatenate([branch.lengths for branch in branches]) - 1 - start
    inside = columns >= 0
    return Batch(tokens, is_real, contexts[inside], (rows[inside], columns[inside]))
