"""Judge the paper's five claims by the rules in docs/reproduction.md, from the reproduction's two runs."""

import argparse
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from alignment_lab.calibration.stored import read_results
from alignment_lab.eval.compare import analyse
from alignment_lab.eval.paired import paired_changes
from alignment_lab.eval.pairing import pairs_of, shared_ids
from alignment_lab.eval.pooling import Group
from alignment_lab.report.wording import number, signed
from alignment_lab.runs.layout import CALIBRATIONS
from alignment_lab.runs.run import Run

CLAIMS = {
    1: "Demonstrations mainly change a pre-trained model's format preference",
    2: "The aligned model is overconfident, with or without demonstrations",
    3: "Format schemes raise the identifier's probability and keep calibration",
    4: "Choice and Mixed schemes cause overconfidence, and DPO-Choice the most",
    5: "Matching the pre-trained model calibrates better than few-shot TS, KDE and a constant T",
}
HEADINGS = {
    "format_prob": "Format probability",
    "ece": "ECE",
    "ece_normalized": "ECE",
    "nll": "NLL",
    "lead": "Overconfidence gap (dpo-choice minus this scheme)",
    "gap": "ECE gap (base-kl minus this method)",
}
MARGIN = 0.05
FORMAT = ("sft-format", "dpo-format")
CHOICE_AND_MIXED = ("sft-choice", "sft-mixed", "dpo-choice", "dpo-mixed")
OTHER_METHODS = ("temperature", "kde", "constant")


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    is_change: bool = True

    def __str__(self) -> str:
        value, low, high = map(signed if self.is_change else number, (self.value, self.low, self.high))
        return f"{value} [{low}, {high}]"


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


def format_schemes(changes: Mapping[str, Changes]) -> str:
    both = [(changes[scheme]["format_prob"], changes[scheme]["overconfidence"]) for scheme in FORMAT]
    return verdict(
        all(rise.low > 0 and over.low > -MARGIN and over.high < MARGIN for rise, over in both),
        any(rise.high < 0 or over.low > MARGIN or over.high < -MARGIN for rise, over in both),
    )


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
    return analyse([result for result in read_results(Run(run)) if result.task == "mmlu"]).groups


def change(before: Group, after: Group) -> dict[str, Estimate]:
    """Compute the paired changes exactly as `compare` does."""
    changes = paired_changes(pairs_of(before, after, shared_ids([*before.results, *after.results])))
    return {metric: Estimate(c.value, c.low or 0.0, c.high or 0.0) for metric, c in changes.items()}


def levels(group: Group, *metrics: str) -> dict[str, Estimate]:
    measured = group.first.metrics
    return {
        metric: Estimate(measured[metric] or 0.0, interval.low, interval.high, is_change=False)
        for metric in metrics
        if (interval := measured.intervals[metric])
    }


def temperature(group: Group) -> str:
    calibration = group.first.calibration
    return f"{calibration.temperature:.2f}" if calibration and calibration.temperature else ""


def show(corner: str, lines: Mapping[str, Mapping[str, object]], *columns: str) -> None:
    """Print a Markdown table. docs/reproduction.md holds these tables, which a test checks."""
    headings = " | ".join(HEADINGS.get(column, column.capitalize()) for column in columns)
    print(f"\n| {corner} | {headings} |\n| --- |{' ---: |' * len(columns)}")
    for name, cells in lines.items():
        print(f"| {name} | {' | '.join(str(cells.get(column, '')) for column in columns)} |")


def judge_schemes(run: Path) -> dict[int, str]:
    groups = {(group.model.scheme, group.prompt.shots): group for group in mmlu_groups(run)}
    base, shown = groups.pop(("base", 0)), groups.pop(("base", 5))
    demonstrated, metrics = change(base, shown), ("format_prob", "accuracy", "confidence")
    lines = {"Zero-shot": levels(base, *metrics), "Five-shot": levels(shown, *metrics)}
    show("Pre-trained", lines | {"Change": demonstrated}, *metrics)

    trained = {scheme: group for (scheme, _), group in groups.items()}
    changes = {scheme: change(base, group) for scheme, group in trained.items()}
    show("Change from the base", changes, *metrics, "overconfidence")
    leads = {
        scheme: change(trained[scheme], trained["dpo-choice"])["overconfidence"]
        for scheme in FORMAT + CHOICE_AND_MIXED
        if scheme != "dpo-choice"
    }
    further = {name: each | {"lead": leads.get(name, "")} for name, each in changes.items()}
    show("Change from the base", further, "nll", "ece", "drift", "lead")
    return {
        1: format_preference(demonstrated),
        3: format_schemes(changes),
        4: choice_schemes(changes, leads.values()),
    }


def judge_pair(run: Path) -> dict[int, str]:
    metrics = ("accuracy", "confidence", "overconfidence", "ece")
    models = {f"{group.model.stage}, {group.shots}": levels(group, *metrics) for group in mmlu_groups(run)}
    show("Model", models, *metrics)

    calibrated = mmlu_groups(run / CALIBRATIONS / "last-stage")
    methods = {group.name: group for group in calibrated if group.prompt.shots == 5}
    others = {name: group for name, group in methods.items() if name != "base-kl"}
    gaps = {name: change(group, methods["base-kl"])["ece"] for name, group in others.items()}
    lines = {
        name: {"T": temperature(group), "gap": gaps.get(name, "")}
        | {"confidence": f"{group.mean('confidence_normalized'):.3f}", **levels(group, "ece_normalized")}
        for name, group in methods.items()
    }
    show("Method", lines, "T", "confidence", "ece_normalized", "gap")
    return {
        2: aligned_overconfidence([models[f"aligned, {shots}-shot"]["overconfidence"] for shots in (0, 5)]),
        5: matching_the_base(gaps[name] for name in OTHER_METHODS),
    }


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the folder that holds smollm2-1.7b and smollm2-instruct")
    runs = parser.parse_args(arguments).runs
    verdicts = judge_schemes(runs / "smollm2-1.7b") | judge_pair(runs / "smollm2-instruct")
    show("Claim", {f"{n}. {claim}": {"verdict": verdicts[n]} for n, claim in CLAIMS.items()}, "verdict")


if __name__ == "__main__":
    main(sys.argv[1:])
