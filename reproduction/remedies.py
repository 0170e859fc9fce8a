"""Print the tables of the remedies' experiment from its stored scores, and draw its figure."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path
from statistics import fmean

import matplotlib.style
import numpy as np
from markdown_tables import Estimate, show
from matplotlib.figure import Figure
from pydantic import BaseModel
from scipy.special import log_softmax

from alignment_lab.eval.intervals import bootstrap
from alignment_lab.eval.margins import margins_of_mean
from alignment_lab.eval.measures import measure_scores
from alignment_lab.eval.paired import Pair, paired_changes
from alignment_lab.eval.scores import Scores
from alignment_lab.report.drawing import STYLE

LEAST_KEPT, MOST_RISE = 0.9, 0.02
"""The goal: keep this share of the fine-tune's gain, and let overconfidence rise by less than this."""


class Trial(BaseModel):
    """One setting that was tried, and how much it lowered the loss of each validation row."""

    steps: int
    learning_rate: float
    gains: list[float]

    @property
    def gain(self) -> Estimate:
        value, gains = fmean(self.gains), np.array(self.gains)
        return Estimate(value, *margins_of_mean(gains, gains.min(), gains.max()).around(value, -inf, inf))


def chosen(trials: Sequence[Trial]) -> Trial | None:
    """Of the settings that learn, and nearly as well as the best, take the highest learning rate."""
    learning = [trial for trial in trials if trial.gain.low > 0]
    good = [
        trial for trial in learning if trial.gain.value >= 0.9 * max(each.gain.value for each in learning)
    ]
    return max(good, key=lambda trial: trial.learning_rate, default=None)


class Arm(BaseModel):
    """One model's scores: the base, or the fine-tune with one remedy."""

    losses: list[float]
    """Of the fine-tune's own test rows."""
    letter_logprobs: list[list[float]]
    """On MMLU, before any temperature."""
    temperature: float = 1.0
    labels: int = 0
    prompts: int = 0
    """How many were scored to fit the temperature."""
    tokens: int = 0
    """How many its own training ran through the model, if it had one."""

    def scores(self, answers: Sequence[int]) -> Scores:
        """Every arm is renormalised over the letters, as a temperature's is."""
        return Scores(
            log_softmax(np.array(self.letter_logprobs) / self.temperature, axis=1), np.array(answers)
        )


class Experiment(BaseModel):
    """All that is stored of one fine-tune. It holds no text of any row or question."""

    model: str
    precision: str
    loss_name: str
    trials: list[Trial]
    ids: list[str]
    answers: list[int]
    base: Arm
    arms: dict[str, Arm]
    """The first is `none`. There are none if no setting learnt its task."""


@dataclass(frozen=True)
class Outcome:
    """What one remedy did."""

    arm: Arm
    kept: Estimate
    """The share of the plain fine-tune's gain."""
    changes: dict[str, Estimate]
    """From the base model, on MMLU."""

    def verdict(self, plain: "Outcome") -> str:
        """Say whether it meets the goal by its estimates, and whether its intervals show that."""
        rise = self.changes["overconfidence"]
        if plain.changes["overconfidence"].value < MOST_RISE:
            return "nothing to remedy"
        if self.arm.labels or rise.value >= MOST_RISE or self.kept.value < LEAST_KEPT:
            return ""
        return "met and shown" if rise.high < MOST_RISE and self.kept.low >= LEAST_KEPT else "met"


def outcomes(experiment: Experiment) -> dict[str, Outcome]:
    base, answers = experiment.base, experiment.answers

    def outcome(arm: Arm) -> Outcome:
        gains, plain = (np.subtract(base.losses, each.losses) for each in (arm, experiment.arms["none"]))
        ends = bootstrap({"kept": lambda counts: (counts @ gains) / (counts @ plain)}, len(gains))["kept"]
        changes = paired_changes([Pair(base.scores(answers), arm.scores(answers))])
        kept = Estimate(gains.sum() / plain.sum(), *ends or (-inf, inf), is_change=False)
        return Outcome(arm, kept, {metric: Estimate.of(each) for metric, each in changes.items()})

    return {name: outcome(arm) for name, arm in experiment.arms.items()}


def cost(arm: Arm, plain: Arm) -> str:
    if arm.prompts:
        return f"{arm.prompts} prompts" + (f", {arm.labels} labels" if arm.labels else "")
    return f"{arm.tokens / plain.tokens:.2f} trainings" if arm.tokens and arm is not plain else ""


def show_experiment(name: str, experiment: Experiment) -> None:
    def own_cells(arm: Arm) -> dict[str, str]:
        measured = measure_scores(arm.scores(experiment.answers), intervals=False)
        floor = f"{measured['ece']:.3f} ({measured['ece_floor_95']:.3f})"
        return {experiment.loss_name: f"{fmean(arm.losses):.3f}", "ECE (noise floor)": floor}

    best, found = chosen(experiment.trials), outcomes(experiment)
    trials = {
        f"{each.steps} steps at {each.learning_rate:g}": {
            "validation gain": each.gain,
            "chosen": "yes" * (each is best),
        }
        for each in experiment.trials
    }
    show(f"{name}, {experiment.precision}", trials, "validation gain", "chosen")
    lines = {
        remedy: {**each.changes, **own_cells(each.arm), "gain kept": each.kept}
        | {"cost": cost(each.arm, experiment.arms["none"]), "goal": each.verdict(found["none"])}
        for remedy, each in found.items()
    }
    on_mmlu = ("accuracy", "overconfidence", "nll", "ECE (noise floor)")
    show(
        name,
        {"base": own_cells(experiment.base)} | lines,
        experiment.loss_name,
        "gain kept",
        *on_mmlu,
        "cost",
        "goal",
    )


def draw(experiments: dict[str, Experiment], path: Path) -> None:
    """Draw a row for each remedy and a colour for each fine-tune, with the goal as a dashed line."""
    found = {name: outcomes(each) for name, each in experiments.items() if each.arms}
    with matplotlib.style.context(STYLE):
        figure = Figure((9, 3.6), layout="constrained")
        left, right = figure.subplots(1, 2, sharey=True)
        for number, (name, remedies) in enumerate(found.items()):
            rows = np.arange(len(remedies)) + 0.22 * (number - (len(found) - 1) / 2)
            for ax, estimates in (
                (left, [each.changes["overconfidence"] for each in remedies.values()]),
                (right, [each.kept for each in remedies.values()]),
            ):
                ax.hlines(rows, [e.low for e in estimates], [e.high for e in estimates], color=f"C{number}")
                ax.plot([e.value for e in estimates], rows, "o", color=f"C{number}", label=name)
            left.set_yticks(range(len(remedies)), list(remedies))
        for ax, goal, title in (
            (left, MOST_RISE, "Change in overconfidence on MMLU"),
            (right, LEAST_KEPT, "Share of the fine-tune's gain that is kept"),
        ):
            ax.axvline(goal, color="grey", linestyle="--", linewidth=1)
            ax.set_title(title)
        left.invert_yaxis()
        figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        figure.savefig(path)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the folder with a JSON file for each fine-tune")
    parser.add_argument("--figure", type=Path, help="where to save the figure")
    given = parser.parse_args(arguments)
    files = sorted(given.results.glob("*.json"))
    if not files:
        parser.error(f"{given.results} holds no results. `make remedies` writes them.")
    experiments = {path.stem: Experiment.model_validate_json(path.read_bytes()) for path in files}
    for name, experiment in experiments.items():
        show_experiment(name, experiment)
    if given.figure:
        draw(experiments, given.figure)


if __name__ == "__main__":
    main(sys.argv[1:])
