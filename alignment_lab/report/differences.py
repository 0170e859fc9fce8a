"""Each line's paired change from its baselines, and why some lines have none."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import combinations

from alignment_lab.eval.paired import METRICS, Change, Pair, paired_changes
from alignment_lab.eval.pairing import QUESTIONS, Digests, Shelf, matched
from alignment_lab.eval.summary import Row
from alignment_lab.report.baselines import baselines, origin
from alignment_lab.report.calibration_table import cases
from alignment_lab.report.layout import Block, Line, arrange, grouped, lines_of, task_key, task_name


@dataclass(frozen=True)
class Difference:
    line: Line
    baseline: Line
    n: int
    changes: dict[str, Change]
    common_step: int | None = None
    """Set if this is the line at a step that all schemes share, in place of its last."""

    @property
    def provisional(self) -> bool:
        """It rests on one seed of training, or for a fitted calibrator on one draw of examples."""
        row = self.line.first
        if "method" in row:
            return row["method"] != "constant"
        return self.line.count("seed") == 1

    def record(self) -> Row:
        """Flat, with the same keys for every difference."""
        row, base = self.line.first, self.baseline.first
        record = {key: row[key] for key in ("task", "partial", "format", "style", "model", "scheme")}
        record |= {"model_written": row["task"] == "general_knowledge", "name": self.line.name}
        record |= {"variant": row["variant"], "shots": row["shots"], "steps": self.line.steps}
        record |= {"baseline": self.baseline.full_label, "baseline_shots": base["shots"], "n": self.n}
        record |= {"common_step": self.common_step, "seeds": self.line.count("seed")}
        record |= {"provisional": self.provisional}
        for metric in METRICS:
            found = asdict(self.changes[metric]) if metric in self.changes else {}
            parts = {"": "value"} if metric == "drift" else {"": "after", "_baseline": "before"}
            stem = "" if metric == "drift" else "_change"
            parts |= {stem: "value", f"{stem}_low": "low", f"{stem}_high": "high"}
            record |= {metric + suffix: found.get(part) for suffix, part in parts.items()}
        return record


@dataclass(frozen=True)
class Lineage:
    """A base model, zero-shot, and every scored checkpoint that was trained from it, on one task."""

    base: Line
    rows: list[Row]
    ids: Digests
    """The questions that all of them answered."""


@dataclass
class Analysis:
    """`rows` are located ones. With `force`, other prompts or precision are paired, and that is noted."""

    rows: list[Row]
    force: bool = False
    shelf: Shelf = field(default_factory=Shelf)
    differences: list[Difference] = field(default_factory=list)
    lineages: list[Lineage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        scored = [row for row in self.rows if "method" not in row]
        self.blocks = arrange(scored)
        for block in self.blocks:
            self._compare_bases(block)
            for line in block.lines:
                self._compare_line(line, block, scored)
            for lineage in self._lineages(block, scored):
                self.lineages.append(lineage)
                self._compare_at_common_step(lineage)
        for case in cases([row for row in self.rows if "method" in row]):
            self.differences += (_calibrated(row, case[0]) for row in case[1:])

    def _note(self, line: Line, text: str) -> None:
        if (note := f"{task_name(line.first)}: {text}") not in self.notes:
            self.notes.append(note)

    def _compare_line(self, line: Line, block: Block, rows: Sequence[Row]) -> None:
        if not origin(line, block, rows):
            wanted = "its family's first stage" if "family" in line.first else "a base of the same weights"
            self._note(line, f"{line.name} is not paired: {wanted} was not scored in this format and style.")
        for baseline in baselines(line, block, rows):
            ids = self.shelf.shared([*baseline.rows, *line.rows])
            if not self._may_pair(baseline, line, ids):
                continue
            self._note_overlap(baseline, line, len(ids))
            self.differences.append(Difference(line, baseline, len(ids), self._changes(baseline, line, ids)))

    def _note_overlap(self, baseline: Line, line: Line, shared: int) -> None:
        both = f"{line.label} and {baseline.full_label}"
        if shared < (most := max(row["n"] for row in [*baseline.rows, *line.rows])):
            self._note(
                line,
                f"{both} differ in questions, and are paired on the {shared:,} of {most:,} that they share.",
            )
        if line.first["shots"] and baseline.first["shots"] and line.count("draw") != baseline.count("draw"):
            self._note(
                line, f"{both} differ in their number of draws, and are paired on those that they share."
            )

    def _may_pair(self, baseline: Line, line: Line, ids: Digests) -> bool:
        found = self._mismatches(baseline, line) if len(ids) else [QUESTIONS]
        allowed = not found or (self.force and QUESTIONS not in found)
        if found:
            outcome = "are paired by force" if allowed else "are not paired"
            remedy = "" if allowed else " Score both with the same options."
            self._note(
                line,
                f"{line.label} and {baseline.full_label} differ in {' and '.join(found)}, "
                f"and {outcome}.{remedy}",
            )
        return allowed

    def _mismatches(self, baseline: Line, line: Line) -> list[str]:
        pairs = matched(baseline.rows, line.rows)
        return list(dict.fromkeys(text for pair in pairs for text in self.shelf.mismatches(*pair)))

    def _changes(self, baseline: Line, line: Line, ids: Digests) -> dict[str, Change]:
        scores = self.shelf.scores
        return paired_changes(
            [
                Pair(scores(one, ids), scores(other, ids), other["seed"], max(one["draw"], other["draw"]))
                for one, other in matched(baseline.rows, line.rows)
            ]
        )

    def _compare_bases(self, block: Block) -> None:
        """Say why two studies' schemes lie in different tables."""
        bases = [line for line in block.lines if line.is_base and line.first["kind"] == "study"]
        for one, other in combinations(bases, 2):
            if one.setting != other.setting or set(one.first["runs"]) & set(other.first["runs"]):
                continue
            found = self._mismatches(one, other)
            shared = len(self.shelf.shared([one.first, other.first]))
            if QUESTIONS not in found and shared < max(one.first["n"], other.first["n"]):
                found.append("questions")
            if one.first["weights"] != other.first["weights"]:
                found.append("weights")
            if found:
                self._note(
                    one,
                    f"{one.name} and {other.name} differ in {' and '.join(found)}. "
                    "Each scheme stands against its own base only.",
                )

    def _lineages(self, block: Block, rows: Sequence[Row]) -> Iterator[Lineage]:
        paired = [
            each
            for each in self.differences
            if each.line in block.lines
            and each.line.first["seed"] is not None
            and not (each.line.first["shots"] or each.baseline.first["shots"])
        ]
        lines = lines_of(row for row in rows if task_key(row) == task_key(block.first))
        for same in grouped(paired, lambda each: each.baseline.name):
            base, labels = same[0].baseline, {each.line.label for each in same}
            trained = [line for line in lines if line.label in labels]
            checkpoints = [row for line in trained for row in line.rows]
            ids = self.shelf.shared([base.first, *checkpoints])
            if all(self._may_pair(base, line, ids) for line in trained):
                yield Lineage(base, checkpoints, ids)

    def _compare_at_common_step(self, lineage: Lineage) -> None:
        if len({row["step"] for row in lineage.rows if row["final"]}) == 1:
            return
        trainings = grouped(lineage.rows, lambda row: (Line([row]).label, row["seed"]))
        steps = set.intersection(*({row["step"] for row in rows} for rows in trainings))
        if not steps:
            self._note(
                lineage.base,
                "the schemes stopped at unequal steps and share no scored checkpoint. "
                "Set eval.checkpoint_limit above 0, or train.stop_loss=0.",
            )
            return
        step = max(steps)
        rows = [row for row in lineage.rows if row["step"] == step]
        ids = self.shelf.shared([lineage.base.first, *rows])
        for line in lines_of(rows):
            changes = self._changes(lineage.base, line, ids)
            self.differences.append(Difference(line, lineage.base, len(ids), changes, step))


def _calibrated(row: Row, untouched: Row) -> Difference:
    """A calibration has already paired each method with `none`, renormalised."""
    changes = {}
    for metric, ends in (("confidence", (None, None)), ("ece", row["intervals"]["ece_change"])):
        before = untouched[f"{metric}_normalized"]
        changes[metric] = Change(row[metric] - before, ends[0], ends[1], before, row[metric])
    named = {key: value for key, value in row["variant"].items() if key == "run"}
    plain = {"variant": named, "seed": None, "step": None}
    line, baseline = (
        row | plain | {"scheme": row["method"]},
        untouched | plain | {"scheme": "none (normalised)"},
    )
    return Difference(Line([line]), Line([baseline]), row["n"], changes)
