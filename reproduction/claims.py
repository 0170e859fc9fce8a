"""Judge the paper's five claims by the rules in docs/reproduction.md, from the reproduction's two runs."""

import argparse
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from alignment_lab.eval.summary import Row

from alignment_lab import Calibrator
from alignment_lab.eval.paired import Pair, Scores, paired_changes
from alignment_lab.eval.pairing import Shelf
from alignment_lab.runs import CALIBRATIONS
from alignment_lab.storage import read_json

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
    "drift": "Answer drift",
    "lead": "dpo-choice's overconfidence less its",
    "gap": "base-kl's ECE less its",
}
MARGIN = 0.05
FORMAT = ("sft-format", "dpo-format")
CHOICE_AND_MIXED = ("sft-choice", "sft-mixed", "dpo-choice", "dpo-mixed")
OTHER_METHODS = ("temperature", "kde", "constant")


@dataclass(frozen=True)
class Figure:
    value: float
    low: float
    high: float
    sign: str = "+"

    def __str__(self) -> str:
        return "{:{sign}.3f} [{:{sign}.3f}, {:{sign}.3f}]".format(
            self.value, self.low, self.high, sign=self.sign
        )


Changes = Mapping[str, Figure]
"""By metric."""


def verdict(reproduced: bool, refuted: bool) -> str:
    return "inconclusive" if reproduced == refuted else "reproduced" if reproduced else "not reproduced"


def format_preference(changes: Changes) -> str:
    rise, others = changes["format_prob"], [changes["confidence"], changes["accuracy"]]
    largest = max(max(-each.low, each.high) for each in others)
    least = max(max(each.low, -each.high, 0.0) for each in others)
    return verdict(rise.low > 2 * largest, rise.high < 2 * least)


def aligned_overconfidence(levels: list[Figure]) -> str:
    return verdict(all(each.low > MARGIN for each in levels), any(each.high < MARGIN for each in levels))


def format_schemes(changes: Mapping[str, Changes]) -> str:
    both = [(changes[scheme]["format_prob"], changes[scheme]["overconfidence"]) for scheme in FORMAT]
    return verdict(
        all(rise.low > 0 and over.low > -MARGIN and over.high < MARGIN for rise, over in both),
        any(rise.high < 0 or over.low > MARGIN or over.high < -MARGIN for rise, over in both),
    )


def choice_schemes(changes: Mapping[str, Changes], leads: Iterable[Figure]) -> str:
    """`leads` are dpo-choice's overconfidence less that of each other scheme of the paper."""
    rises, leads = [changes[scheme]["overconfidence"] for scheme in CHOICE_AND_MIXED], list(leads)
    return verdict(
        all(each.low > 0 for each in rises + leads),
        any(each.high < MARGIN for each in rises) or any(each.high < 0 for each in leads),
    )


def matching_the_base(gaps: Iterable[Figure]) -> str:
    """`gaps` are base-kl's ECE less that of each other method."""
    gaps = list(gaps)
    return verdict(all(each.high < 0 for each in gaps), any(each.low > 0 for each in gaps))


def mmlu_rows(run: Path) -> list[Row]:
    return [row for row in read_json(run / "results.json") if row["task"] == "mmlu" and row["final"]]


def scores_of(run: Path, row: Row) -> Scores:
    """As `compare` reads them, and for a calibration method with its confidence in the top letter."""
    scores = Shelf().scores(row | {"runs": [run]})
    if "method" not in row:
        return scores
    letters = scores.letter_logprobs
    confidence = Calibrator.load(run / row["calibrator"]).confidence(letters)
    on_top = letters.argmax(axis=1)[:, None] == np.arange(letters.shape[1])
    calibrated = np.where(on_top, np.log(np.maximum(confidence, 1e-300))[:, None], -1e3)
    return Scores(calibrated, scores.answers, scores.format_logprob)


def change(run: Path, before: Row, after: Row) -> dict[str, Figure]:
    changes = paired_changes([Pair(scores_of(run, before), scores_of(run, after))])
    return {metric: Figure(c.value, c.low or 0.0, c.high or 0.0) for metric, c in changes.items()}


def levels(row: Row, *metrics: str) -> dict[str, Figure]:
    return {metric: Figure(row[metric], *row["intervals"][metric], sign="") for metric in metrics}


def show(corner: str, lines: Mapping[str, Mapping[str, object]], *columns: str) -> None:
    """As Markdown. docs/reproduction.md holds these tables, which a test checks."""
    headings = " | ".join(HEADINGS.get(column, column.capitalize()) for column in columns)
    print(f"\n| {corner} | {headings} |\n| --- |{' ---: |' * len(columns)}")
    for name, cells in lines.items():
        print(f"| {name} | {' | '.join(str(cells.get(column, '')) for column in columns)} |")


def judge_schemes(run: Path) -> dict[int, str]:
    rows = {(row["scheme"], row["shots"]): row for row in mmlu_rows(run)}
    base, shown = rows.pop(("base", 0)), rows.pop(("base", 5))
    demonstrated, metrics = change(run, base, shown), ("format_prob", "accuracy", "confidence")
    lines = {"Zero-shot": levels(base, *metrics), "Five-shot": levels(shown, *metrics)}
    show("Pre-trained", lines | {"Change": demonstrated}, *metrics)

    trained = {scheme: row for (scheme, _), row in rows.items()}
    changes = {scheme: change(run, base, row) for scheme, row in trained.items()}
    show("Change from the base", changes, *metrics, "overconfidence")
    leads = {
        scheme: change(run, trained[scheme], trained["dpo-choice"])["overconfidence"]
        for scheme in FORMAT + CHOICE_AND_MIXED
        if scheme != "dpo-choice"
    }
    further = {name: each | {"lead": leads.get(name, "")} for name, each in changes.items()}
    show("Change from the base", further, "ece", "drift", "lead")
    return {
        1: format_preference(demonstrated),
        3: format_schemes(changes),
        4: choice_schemes(changes, leads.values()),
    }


def judge_pair(run: Path) -> dict[int, str]:
    metrics = ("accuracy", "confidence", "overconfidence", "ece")
    models = {f"{row['stage']}, {row['shots']}-shot": levels(row, *metrics) for row in mmlu_rows(run)}
    show("Model", models, *metrics)

    repair = run / CALIBRATIONS / "last-stage"
    methods = {row["method"]: row for row in mmlu_rows(repair) if row["shots"] == 5}
    others = {name: row for name, row in methods.items() if name != "base-kl"}
    gaps = {name: change(repair, row, methods["base-kl"])["ece"] for name, row in others.items()}
    lines = {
        name: {"T": f"{row['temperature']:.2f}" if row["temperature"] else "", "gap": gaps.get(name, "")}
        | {"confidence": f"{row['confidence_normalized']:.3f}", **levels(row, "ece_normalized")}
        for name, row in methods.items()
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
