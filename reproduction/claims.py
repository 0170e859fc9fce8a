"""Judge the paper's five claims by the rules in docs/reproduction.md, from the reproduction's two runs."""

import argparse
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from statistics import fmean, median

from markdown_tables import Estimate, show

from alignment_lab import Calibrator, LabError
from alignment_lab.calibration.stored import read_results
from alignment_lab.config.recipe import PAPER_SCHEMES
from alignment_lab.eval.compare import analyse
from alignment_lab.eval.metrics import ece
from alignment_lab.eval.paired import Pair, paired_changes
from alignment_lab.eval.pairing import mismatch, pairs_of, shared_ids
from alignment_lab.eval.pooling import Group
from alignment_lab.eval.scores import Scores
from alignment_lab.runs.layout import CALIBRATIONS
from alignment_lab.runs.run import Run

CLAIMS = {
    1: "Demonstrations mainly change a pre-trained model's format preference",
    2: "The aligned model is overconfident, with or without demonstrations",
    3: "Format schemes raise the identifier's probability and keep calibration",
    4: "Choice and Mixed schemes cause overconfidence, and DPO-Choice the most",
    5: "Matching the pre-trained model calibrates better than few-shot TS, KDE and a constant T",
}
SCHEMES, INSTRUCT = "smollm2-1.7b", "smollm2-instruct"
EXAMPLES, LABELS = f"{INSTRUCT}/{CALIBRATIONS}/last-stage", f"{INSTRUCT}/{CALIBRATIONS}/labels"
LATER_SET = "calibrators/{method}-draw-{draw}.json"
"""A method's fit on a set of examples after the first."""
NOT_RUN = "not run"
MARGIN = 0.05
FORMAT = ("sft-format", "dpo-format")
CHOICE_AND_MIXED = ("sft-choice", "sft-mixed", "dpo-choice", "dpo-mixed")
OTHER_METHODS = ("temperature", "kde", "constant")
FURTHER_OBJECTIVES = ("kto", "grpo")

Changes = Mapping[str, Estimate]
"""By metric."""


def verdict(reproduced: bool, refuted: bool) -> str:
    return "inconclusive" if reproduced == refuted else "reproduced" if reproduced else "not reproduced"


def format_preference(changes: Changes) -> str:
    rise, others = changes["format_prob"], [changes["confidence"], changes["accuracy"]]
    largest = max(max(-each.low, each.high) for each in others)
    least = max(max(each.low, -each.high, 0.0) for each in others)
    return verdict(rise.low > 2 * largest, rise.high < 2 * least)


def aligned_overconfidence(levels: list[Estimate]) -> str:
    return verdict(all(each.low > MARGIN for each in levels), any(each.high < MARGIN for each in levels))


def _keeps_calibration(changes: Changes) -> bool:
    over = changes["overconfidence"]
    return changes["format_prob"].low > 0 and over.low > -MARGIN and over.high < MARGIN


def _fails_as_format(changes: Changes) -> bool:
    over = changes["overconfidence"]
    return changes["format_prob"].high < 0 or over.low > MARGIN or over.high < -MARGIN


def format_schemes(changes: Mapping[str, Changes]) -> str:
    both = [changes[scheme] for scheme in FORMAT]
    return verdict(all(map(_keeps_calibration, both)), any(map(_fails_as_format, both)))


def splits(format: Changes, choice: Changes, lead: Estimate) -> str:
    """Judge one objective. `lead` is its Choice scheme's overconfidence minus its Format scheme's."""
    rise = choice["overconfidence"]
    yes = _keeps_calibration(format) and rise.low > 0 and lead.low > 0
    no = _fails_as_format(format) or rise.high < MARGIN
    return "inconclusive" if yes == no else "yes" if yes else "no"


def choice_schemes(changes: Mapping[str, Changes], leads: Iterable[Estimate]) -> str:
    """Judge claim 4. `leads` are dpo-choice's overconfidence minus that of each other scheme of the paper."""
    rises, leads = [changes[scheme]["overconfidence"] for scheme in CHOICE_AND_MIXED], list(leads)
    return verdict(
        all(each.low > 0 for each in rises + leads),
        any(each.high < MARGIN for each in rises) or any(each.high < 0 for each in leads),
    )


def matching_the_base(gaps: Iterable[Estimate]) -> str:
    """Judge claim 5. `gaps` are base-kl's ECE minus that of each other method."""
    gaps = list(gaps)
    return verdict(all(each.high < 0 for each in gaps), any(each.low > 0 for each in gaps))


def mmlu_groups(run: Path) -> list[Group]:
    if not (run / "rows").is_dir():
        return []
    return analyse([result for result in read_results(Run(run)) if result.task == "mmlu"]).groups


def change(before: Group, after: Group) -> dict[str, Estimate]:
    """Compute the paired changes exactly as `compare` does."""
    ids = shared_ids([*before.results, *after.results])
    if diff := mismatch(before, after, ids):
        raise LabError(f"{after.label} and {before.label} differ in {diff.names()}. Score both in one run.")
    changes = paired_changes(pairs_of(before, after, ids))
    return {metric: Estimate.of(each) for metric, each in changes.items()}


def levels(group: Group, *metrics: str) -> dict[str, Estimate]:
    measured = group.first.metrics
    return {
        metric: Estimate(measured[metric] or 0.0, interval.low, interval.high, is_change=False)
        for metric in metrics
        if (interval := measured.intervals[metric])
    }


def judge_schemes(run: Path) -> dict[int, str]:
    """Judge claims 1, 3 and 4, each if its schemes have been scored."""
    groups = {(group.model.scheme, group.prompt.shots): group for group in mmlu_groups(run)}
    if not groups:
        return {}
    base, shown = groups.pop(("base", 0)), groups.pop(("base", 5))
    demonstrated, metrics = change(base, shown), ("format_prob", "accuracy", "confidence")
    lines = {"Zero-shot": levels(base, *metrics), "Five-shot": levels(shown, *metrics)}
    show("Pre-trained", lines | {"Change": demonstrated}, *metrics)
    verdicts = {1: format_preference(demonstrated)}

    order = {name: place for place, name in enumerate(PAPER_SCHEMES)}
    names = sorted((scheme for scheme, _ in groups), key=lambda name: (order.get(name, len(order)), name))
    trained = {scheme: groups[scheme, 0] for scheme in names}
    changes = {scheme: change(base, group) for scheme, group in trained.items()}
    leads = {
        scheme: change(trained[scheme], trained["dpo-choice"])["overconfidence"]
        for scheme in PAPER_SCHEMES
        if scheme != "dpo-choice" and {scheme, "dpo-choice"} <= trained.keys()
    }
    cells = {
        name: each | {"seeds": len(trained[name].seeds), "lead": leads.get(name, "")}
        for name, each in changes.items()
    }
    show("Change from the base", cells, "seeds", *metrics, "overconfidence")
    show("Change from the base", cells, "nll", "ece", "drift", "lead")
    _judge_further_objectives(trained, changes)
    if trained.keys() >= set(FORMAT):
        verdicts[3] = format_schemes(changes)
    if trained.keys() >= set(PAPER_SCHEMES):
        verdicts[4] = choice_schemes(changes, leads.values())
    return verdicts


def _judge_further_objectives(trained: Mapping[str, Group], changes: Mapping[str, Changes]) -> None:
    lines = {}
    for objective in FURTHER_OBJECTIVES:
        format, choice = f"{objective}-format", f"{objective}-choice"
        if {format, choice} <= trained.keys():
            lead = change(trained[format], trained[choice])["overconfidence"]
            lines[objective.upper()] = {
                "split": lead,
                "answer": splits(changes[format], changes[choice], lead),
            }
    show("Objective", lines, "split", "answer")


def judge_aligned_model(run: Path) -> dict[int, str]:
    """Judge claim 2, for each style of prompt."""
    metrics, groups = ("accuracy", "confidence", "overconfidence", "ece"), mmlu_groups(run)
    lines = {
        f"{each.model.stage}, {each.prompt.style}, {each.shots}": levels(each, *metrics) for each in groups
    }
    show("Model", lines, *metrics)
    by_style = {
        style: aligned_overconfidence(
            [lines[f"aligned, {style}, {n}-shot"]["overconfidence"] for n in (0, 5)]
        )
        for style in ("plain", "chat")
        if f"aligned, {style}, 0-shot" in lines
    }
    return {2: "; ".join(f"{found} ({style})" for style, found in by_style.items())} if by_style else {}


def calibrators(group: Group) -> list[Calibrator]:
    """Load a method's fit on each set of examples. One that learns nothing from them has a single fit."""
    run, stored = group.first.file.run, group.first.calibration
    later = [LATER_SET.format(method=stored.method, draw=draw) for draw in range(1, len(stored.draws))]
    return [Calibrator.load(run / file) for file in [stored.file, *later]]


def ece_gap(others: Sequence[Scores], matched: Sequence[Scores]) -> Estimate:
    """Return the mean gap over the sets of examples, with an interval over questions and sets."""
    pairs = [Pair(other, own, draw=draw) for draw, (other, own) in enumerate(zip(cycle(others), matched))]
    return Estimate.of(paired_changes(pairs)["ece"])


def judge_methods(examples: Path, labels: Path) -> dict[int, str]:
    """Judge claim 5. The temperature that is fitted on `labels` is only shown."""
    groups = {group.name: group for group in mmlu_groups(examples) if group.prompt.shots == 5}
    if not groups:
        return {}
    if reference := [group for group in mmlu_groups(labels) if group.name == "temperature"]:
        groups["temperature, 200 labels"] = reference[0]
    scores = {
        name: [each.apply(group.first.file.hashed).scores for each in calibrators(group)]
        for name, group in groups.items()
    }
    gaps = {name: ece_gap(each, scores["base-kl"]) for name, each in scores.items() if name != "base-kl"}
    lines = {}
    for name, sets in scores.items():
        temperatures = [draw.temperature for draw in groups[name].first.calibration.draws if draw.temperature]
        lines[name] = {
            "T": _with_range(median(temperatures), temperatures, 2) if temperatures else "",
            "confidence": f"{fmean(each.confidence.mean() for each in sets):.3f}",
            "ece": _with_range(fmean(eces := [ece(each.confidence, each.correct) for each in sets]), eces, 3),
            "gap": gaps.get(name, ""),
        }
    show("Method", lines, "T", "confidence", "ece", "gap")
    return {5: matching_the_base(gaps[name] for name in OTHER_METHODS)}


def _with_range(centre: float, values: Sequence[float], digits: int) -> str:
    ends = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{centre:.{digits}f}{ends}"


def basis(run: Path, schemes: Sequence[str] = ()) -> str:
    """Say how many questions a verdict rests on, and the fewest seeds that any of its schemes has."""
    groups = mmlu_groups(run)
    seeds = min((len(group.seeds) for group in groups if group.model.scheme in schemes), default=0)
    questions = f"{groups[0].first.n:,} questions" if groups else ""
    return questions + (f", {seeds} seed{'s' * (seeds > 1)}" if seeds else "")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help=f"the folder that holds {SCHEMES} and {INSTRUCT}")
    runs = parser.parse_args(arguments).runs
    verdicts = judge_schemes(runs / SCHEMES) | judge_aligned_model(runs / INSTRUCT)
    verdicts |= judge_methods(runs / EXAMPLES, runs / LABELS)
    if not verdicts:
        parser.error(f"{runs} holds no scores in {SCHEMES} or {INSTRUCT}. Try reproduction/results.")
    bases = {
        1: basis(runs / SCHEMES),
        2: basis(runs / INSTRUCT),
        3: basis(runs / SCHEMES, FORMAT),
        4: basis(runs / SCHEMES, PAPER_SCHEMES),
        5: basis(runs / EXAMPLES),
    }
    lines = {
        f"{n}. {claim}": {"verdict": verdicts.get(n, NOT_RUN), "rests on": bases[n] * (n in verdicts)}
        for n, claim in CLAIMS.items()
    }
    show("Claim", lines, "verdict", "rests on")


if __name__ == "__main__":
    main(sys.argv[1:])
