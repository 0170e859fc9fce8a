"""What the figures show, in a few sentences. No sentence says more than an interval does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from alignment_lab.eval.summary import Row
from alignment_lab.report.change_tables import Section, sections, signed
from alignment_lab.report.differences import Analysis, Difference
from alignment_lab.report.layout import TITLES, Line, grouped, task_key, task_title

_NAMED = 6


@dataclass(frozen=True)
class Finding:
    topic: str
    sentences: list[str]


def findings(analysis: Analysis) -> list[Finding]:
    """One for each task and baseline in the same setting. The task that was trained on comes last."""
    like_for_like = [
        each
        for each in analysis.differences
        if each.line.setting == each.baseline.setting and not each.common_step
    ]
    found = [(section.first.line.first, _compared(section)) for section in sections(like_for_like)]
    covered = {task_key(row) for row, _ in found}
    for block in analysis.blocks:
        if task_key(block.first) not in covered:
            found.append((block.first, Finding(block.title, [_standing(line) for line in block.lines])))
    if not found:  # a calibration with no method but `none`
        for row in analysis.rows:
            found.append((row, Finding(task_title(row, [row["n"]]), [_standing(Line([row]))])))
    return [finding for _, finding in sorted(found, key=lambda pair: pair[0]["task"] == "word_picking")]


def _compared(section: Section) -> Finding:
    is_calibration = "method" in section.first.line.first
    told = ("ece", "overconfidence", "confidence", "accuracy", "format_prob")
    metrics = [each for each in told if each in section.metrics]
    sentences = [_verdict(section.differences, metric) for metric in (["ece"] if is_calibration else metrics)]
    if is_calibration:
        sentences = [_calibration_levels(section), *sentences, *_over_draws(section)]
    elif len(section.differences) > 1:
        by_drift = sorted(section.differences, key=lambda each: each.changes["drift"].value)
        least, most = (f"{d.changes['drift'].value:.3f} ({d.line.name})" for d in (by_drift[0], by_drift[-1]))
        sentences.append(f"Answer drift runs from {least} to {most}.")
    return Finding(f"{section.task}. Against {section.against}", sentences + section.notes)


def _verdict(differences: Sequence[Difference], metric: str) -> str:
    by_size = sorted(differences, key=lambda each: -abs(each.changes[metric].value))
    sides = {
        same[0].changes[metric].direction: same
        for same in grouped(by_size, lambda d: d.changes[metric].direction)
    }
    title = TITLES[metric][0].upper() + TITLES[metric][1:]
    if set(sides) == {0}:
        return f"{title}: no difference shown."
    clauses = [
        f"{verb} with "
        + _listed([f"{d.line.name} ({_amount(d.changes[metric].value)})" for d in sides[side]])
        for side, verb in ((1, "rose"), (-1, "fell"))
        if side in sides
    ]
    rest = f"; no difference shown for {_listed([d.line.name for d in sides[0]])}" if 0 in sides else ""
    return f"{title} {', and '.join(clauses)}{rest}."


def _calibration_levels(section: Section) -> str:
    lowest = min(section.differences, key=lambda each: each.changes["ece"].value)
    change = lowest.changes["ece"]
    return (
        f"ECE is {change.before:.3f} before calibration. The lowest estimate after it is {change.after:.3f}, "
        f"with {lowest.line.name}."
    )


def _over_draws(section: Section) -> Iterator[str]:
    """The first draw alone may have been a lucky one."""
    errors = {
        each.line.name: [draw["ece"] for draw in each.line.first["draws"]] for each in section.differences
    }
    ranges = [f"{min(each):.3f} to {max(each):.3f} with {name}" for name, each in errors.items() if each[1:]]
    if ranges:
        yield f"Over {max(map(len, errors.values()))} draws of examples, ECE runs from {_listed(ranges)}."


def _standing(line: Line) -> str:
    mean: Row = {metric: line.mean(metric) for metric in ("accuracy", "confidence", "ece", "ece_floor_95")}
    verdict = "above" if mean["ece"] > mean["ece_floor_95"] else "within"
    return (
        f"{line.full_label}: accuracy {mean['accuracy']:.3f} at confidence {mean['confidence']:.3f}. Its ECE "
        f"of {mean['ece']:.3f} is {verdict} what noise gives a calibrated model ({mean['ece_floor_95']:.3f})."
    )


def _amount(change: float) -> str:
    return signed(change) if abs(change) >= 0.0005 else "by under 0.001"


def _listed(names: list[str]) -> str:
    if len(names) > _NAMED:
        names = [*names[: _NAMED - 1], f"{len(names) - _NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
