"""Result rows arranged for display: a block for each task, with a line for each thing compared."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import mean, stdev
from typing import TypeVar

from alignment_lab.contenders import Contender
from alignment_lab.data_gen.schemes import BASE
from alignment_lab.eval.summary import Row

HEADINGS = {
    "accuracy": "accuracy",
    "confidence": "confidence",
    "ece": "ECE",
    "ece_floor_95": "ECE noise",
    "letter_mass": "letter mass",
    "format_prob": "format prob",
}
TITLES = HEADINGS | {"overconfidence": "overconfidence", "drift": "answer drift"}
T = TypeVar("T")
_TASK_KINDS = {"general_knowledge": "model-written", "word_picking": "held-out words"}


@dataclass(frozen=True)
class Line:
    rows: list[Row]
    """One for each seed and each draw of demonstrations."""

    @property
    def first(self) -> Row:
        return self.rows[0]

    @property
    def name(self) -> str:
        return contender_of(self.first).name

    @property
    def label(self) -> str:
        return self.full_label if self.first["shots"] else self.name

    @property
    def setting(self) -> str:
        """Named even when it is zero-shot."""
        return f"{self.first['shots']}-shot" + ("" if self.first["demonstrations"] == "own" else " borrowed")

    @property
    def full_label(self) -> str:
        return f"{self.name}, {self.setting}"

    @property
    def is_base(self) -> bool:
        return self.first["scheme"] == BASE and "family" not in self.first

    @property
    def steps(self) -> str:
        steps = sorted({row["step"] for row in self.rows} - {None})
        return "-".join(str(step) for step in dict.fromkeys(steps[:1] + steps[-1:]))

    @property
    def repeats(self) -> str:
        return " x ".join(f"{self.count(key)} {key}s" for key in ("seed", "draw") if self.count(key) > 1)

    def count(self, key: str) -> int:
        return len({row[key] for row in self.rows} - {None})

    def mean(self, metric: str) -> float | None:
        return None if self.first[metric] is None else mean(row[metric] for row in self.rows)

    def spread(self, metric: str) -> float | None:
        """The sample standard deviation over the rows."""
        if self.first[metric] is None or len(self.rows) == 1:
            return None
        return stdev(row[metric] for row in self.rows)


@dataclass(frozen=True)
class Block:
    lines: list[Line]

    @property
    def first(self) -> Row:
        return self.lines[0].first

    @property
    def title(self) -> str:
        return task_title(self.first, [line.first["n"] for line in self.lines])


def contender_of(row: Row) -> Contender:
    return Contender(row["scheme"], row["seed"], row["variant"], row.get("family"), row.get("stage"))


def task_name(row: Row) -> str:
    """With what a reader must know of the task wherever it is named."""
    kinds = [_TASK_KINDS.get(row["task"]), row["partial"] and f"PARTIAL: {row['partial']}"]
    return f"{row['task']} ({', '.join(filter(None, kinds))})" if any(kinds) else row["task"]


def task_title(row: Row, counts: Iterable[int]) -> str:
    ordered = sorted(counts)
    n = " to ".join(f"{count:,}" for count in dict.fromkeys([ordered[0], ordered[-1]]))
    return f"{task_name(row)}: {n} questions, {row['format']}, {row['style']}"


def task_key(row: Row) -> tuple[str, str, str]:
    return row["task"], row["format"], row["style"]


def arrange(rows: Sequence[Row]) -> list[Block]:
    """Final checkpoints only, in the order in which they were scored."""
    return [Block(lines_of(task)) for task in grouped((row for row in rows if row["final"]), task_key)]


def lines_of(rows: Iterable[Row]) -> list[Line]:
    return [Line(same) for same in grouped(rows, lambda row: Line([row]).label)]


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
