"""Token sequences merged into a tree, so that each distinct prefix appears once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer]


@dataclass(frozen=True)
class Row:
    """A run of nodes that go through the model together."""

    tokens: Ints
    positions: Ints
    visible: NDArray[np.bool_]
    """(T, P + T): whether a node attends to each node that the previous row kept, then to each of its own."""
    seen_positions: Ints
    """The positions of those P + T nodes."""
    kept: Ints
    """Which of those P + T nodes are ancestors of the next row."""
    contexts: Ints
    """The contexts that end in this row."""
    columns: Ints
    """Where in the row each of them ends."""


class PrefixTree:
    """Nodes are numbered depth first, so node j is an ancestor of i (or i itself) if j <= i < end[j]."""

    def __init__(self, contexts: Sequence[Ints]) -> None:
        self.order = np.array(sorted(range(len(contexts)), key=lambda i: contexts[i].tobytes()), dtype=int)
        ordered = [contexts[i] for i in self.order]
        shared = np.array([0, *(common_length(a, b) for a, b in pairwise(ordered))])
        lengths = np.array([len(context) for context in ordered])
        stops = np.cumsum(lengths - shared)

        self.last_node = stops - 1
        """The node at which each context ends, in the sequence of `order`."""
        self.is_leaf = np.append(shared[1:] < lengths[:-1], True)
        """Whether no later context in `order` contains this one."""
        self.tokens = np.concatenate([context[n:] for context, n in zip(ordered, shared, strict=True)])
        self.positions = np.arange(stops[-1]) + np.repeat(lengths - stops, lengths - shared)
        self.end = np.empty(stops[-1], dtype=np.int32)

        path = np.empty(lengths.max(), dtype=int)
        for kept, length, stop, kept_next in zip(shared, lengths, stops, [*shared[1:], 0], strict=True):
            path[kept:length] = np.arange(stop - length + kept, stop)
            self.end[path[kept_next:length]] = stop

    def rows(self, row_tokens: int, multiple: int = 1) -> Iterator[Row]:
        """Cut the nodes into rows of about equal size, none above `row_tokens`, and a `multiple` of them."""
        every = np.arange(len(self.tokens), dtype=np.int32)  # narrow, since each row compares all its pairs
        seen = every[:0]
        count = -(-len(every) // (row_tokens * multiple)) * multiple
        for nodes in np.array_split(every, min(count, len(every))):
            seen = np.concatenate([seen, nodes])
            kept = np.flatnonzero(self.end[seen] > nodes[-1] + 1)
            ending = slice(*np.searchsorted(self.last_node, [nodes[0], nodes[-1] + 1]))
            yield Row(
                tokens=self.tokens[nodes],
                positions=self.positions[nodes],
                seen_positions=self.positions[seen],
                kept=kept,
                visible=(seen <= nodes[:, None]) & (nodes[:, None] < self.end[seen]),
                contexts=self.order[ending],
                columns=self.last_node[ending] - nodes[0],
            )
            seen = seen[kept]

    def groups(self, tokens: int) -> list[Ints]:
        """Split the contexts into groups that each add at most about `tokens` nodes."""
        return np.split(self.order, np.flatnonzero(np.diff(self.last_node // tokens)) + 1)

    def branches(self) -> list[Ints]:
        """Group the contexts so that each group's last member has the others as prefixes."""
        return np.split(self.order, np.flatnonzero(self.is_leaf)[:-1] + 1)


def common_length(a: Ints, b: Ints) -> int:
    """Return the length of the longest prefix that two sequences share."""
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length
