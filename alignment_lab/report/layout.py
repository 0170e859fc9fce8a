"""Result rows arranged for display: a block for each task, with a line for each thing compared."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import mean, stdev

from alignment_lab.data_gen.schemes import BASE
from alignment_lab.eval.summary import Row
from alignment_lab.runs import Contender

HEADINGS = {
    "accuracy": "accuracy",
    "confidence": "confidence",
    "ece": "ECE",
    "ece_floor_95": "ECE noise",
    "letter_mass": "letter mass",
    "format_prob": "format prob",
}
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
        row = self.first
        return Contender(row["scheme"], None, row["variant"], row.get("family"), row.get("stage")).name

    @property
    def label(self) -> str:
        shots = f", {self.first['shots']}-shot" if self.first["shots"] else ""
        return self.name + shots + ("" if self.first["demonstrations"] == "own" else " borrowed")

    @property
    def is_base(self) -> bool:
        return self.first["scheme"] == BASE and "family" not in self.first

    @property
    def steps(self) -> str:
        steps = sorted({row["step"] for row in self.rows} - {None})
        return "-".join(str(step) for step in dict.fromkeys(steps[:1] + steps[-1:]))

    @property
    def repeats(self) -> str:
        counts = {name: len({row[name] for row in self.rows}) for name in ("seed", "draw")}
        return " x ".join(f"{count} {name}s" for name, count in counts.items() if count > 1)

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
        row = self.first
        kind = f"PARTIAL: {row['partial']}" if row["partial"] else _TASK_KINDS.get(row["task"])
        counts = sorted({line.first["n"] for line in self.lines})
        n = " to ".join(f"{count:,}" for count in dict.fromkeys([counts[0], counts[-1]]))
        return f"{row['task']}{f' ({kind})' if kind else ''}: {n} questions, {row['format']}, {row['style']}"


def arrange(rows: Sequence[Row]) -> list[Block]:
    """Final checkpoints only, in the order in which they were scored."""
    tasks = _grouped((row for row in rows if row["final"]), lambda r: (r["task"], r["format"], r["style"]))
    return [Block([Line(same) for same in _grouped(task, lambda row: Line([row]).label)]) for task in tasks]


def _grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())
