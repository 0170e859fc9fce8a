"""How often the 95% intervals hold the truth. Run this file to print the table in docs/metrics.md.

Each scenario is a large population of four-option questions whose answers have known probabilities, so
the true value of each metric is an expectation, worked out here without the package's code.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax

from alignment_lab.eval.measures import measure_scores
from alignment_lab.eval.paired import Pair, paired_changes
from alignment_lab.eval.scores import Scores

POPULATION = 100_000
MEANS = ("accuracy", "confidence", "overconfidence", "nll", "brier", "format_prob", "letter_mass")
SINGLE = (*MEANS, "ece", "auroc")
PAIRED = (*MEANS, "ece", "drift")


@dataclass(frozen=True)
class Scenario:
    """Both models multiply the true logits by a sharpness: 1 is calibrated, and more is overconfident."""

    before: float = 1.0
    after: float = 1.0
    knowledge: float = 1.5  # The spread of the true logits, which sets the accuracy.
    disturbance: float = 0.0  # The noise that training adds to the logits.
    tail: float = 0.0  # The log-scale spread of that noise from question to question.
    pull: float = 0.0  # After training, logits are flattened on easy questions and sharpened on hard ones.
    blind_spots: float = 0.0  # The share of questions whose answer is random, whatever the models think.
    collapses: float = 0.0  # The share of questions on which the trained model leaves the format.
    seeds: int = 1
    seed_spread: float = 0.0  # The log-scale spread of training's effect from seed to seed.


SCENARIOS = {
    "no change": Scenario(disturbance=0.05),
    "slight rise": Scenario(after=1.15),
    "large rise": Scenario(after=3.0, disturbance=0.7),
    "overconfident base": Scenario(before=2.0, after=3.0, disturbance=0.5),
    "repair": Scenario(before=4.0, after=1.0),
    "underconfidence": Scenario(before=0.35, after=0.7),
    "gaps of mixed sign": Scenario(before=1.1, pull=0.9),
    "two calibrated models": Scenario(before=0.0),
    "accuracy near 1": Scenario(after=2.0, knowledge=60.0, blind_spots=0.03),
    "accuracy near 0": Scenario(before=-0.01, after=-0.2, knowledge=2.5),
    "heavy tails": Scenario(after=1.5, disturbance=0.3, tail=1.2, collapses=0.03),
    "two seeds": Scenario(after=2.0, disturbance=0.5, seeds=2, seed_spread=0.2),
    "five seeds": Scenario(before=2.0, after=3.0, disturbance=0.5, seeds=5, seed_spread=0.2),
}


@cache
def population():
    """Each question's true logits, response to training, and three more normal traits."""
    rng = np.random.default_rng(0)
    return (
        rng.normal(size=(POPULATION, 4)),
        rng.normal(size=(POPULATION, 4)),
        rng.normal(size=(POPULATION, 3)),
    )


def answer_probs(scenario, index):
    known = softmax(scenario.knowledge * population()[0][index], axis=1)
    return (1 - scenario.blind_spots) * known + scenario.blind_spots / 4


def model_before(scenario, index):
    """Letter log-probabilities and format log-probability. A sharpness of 0 always guesses A."""
    logits, _, traits = (each[index] for each in population())
    return log_softmax(scenario.before * scenario.knowledge * logits, axis=1), np.log(expit(traits[:, 0]))


def model_after(scenario, index, luck):
    logits, response, traits = (each[index] for each in population())
    effect, logits = np.exp(scenario.seed_spread * luck), scenario.knowledge * logits
    noise = scenario.disturbance * np.exp(scenario.tail * traits[:, 1:2]) * response
    sharpness = scenario.after * (np.ptp(logits, axis=1, keepdims=True) / 3) ** -scenario.pull
    collapsed = index < scenario.collapses * POPULATION
    mass = np.where(collapsed, 0.05, 1 - 1e-3 * expit(traits[:, 2]))
    letters = log_softmax(effect * sharpness * (logits + effect * noise), axis=1) + np.log(mass)[:, None]
    return letters, np.log(np.where(collapsed, 0.02, expit(traits[:, 0] + 5 * effect)))


def expected_metrics(truth, letters, format_logprob):
    confidence, right = np.exp(letters.max(axis=1)), truth[np.arange(len(truth)), letters.argmax(axis=1)]
    probs = softmax(letters, axis=1)
    bins = np.maximum(np.ceil(10 * confidence).astype(int), 1)
    _, level = np.unique(confidence, return_inverse=True)
    rights, wrongs = np.bincount(level, right), np.bincount(level, 1 - right)
    return {
        "accuracy": right.mean(),
        "confidence": confidence.mean(),
        "overconfidence": (confidence - right).mean(),
        "nll": -(truth * log_softmax(letters, axis=1)).sum(axis=1).mean(),
        "brier": (probs**2 - 2 * probs * truth + truth).sum(axis=1).mean(),
        "format_prob": np.exp(format_logprob).mean(),
        "letter_mass": np.exp(letters).sum(axis=1).mean(),
        "ece": np.abs(np.bincount(bins, right - confidence)).sum() / len(right),
        "auroc": rights @ (wrongs.cumsum() - wrongs / 2) / (rights.sum() * wrongs.sum()),
    }


@cache
def true_values(scenario):
    """The metrics before, and their changes averaged over all seeds by Gaussian quadrature."""
    index = np.arange(POPULATION)
    truth, first = answer_probs(scenario, index), model_before(scenario, index)
    before, changes = expected_metrics(truth, *first), Counter()
    lucks, weights = np.polynomial.hermite_e.hermegauss(5 if scenario.seed_spread else 1)
    for luck, weight in zip(lucks, weights / weights.sum(), strict=True):
        second = model_after(scenario, index, luck)
        for key, value in expected_metrics(truth, *second).items():
            changes[key] += weight * (value - before[key])
        log_ratio = first[0] - log_softmax(second[0], axis=1)
        changes["drift"] += weight * (np.exp(first[0]) * log_ratio).sum(axis=1).mean()
    return before, changes


def study(scenario, n, rng):
    """Draw `n` questions with their answers, and train once for each seed."""
    index = rng.integers(POPULATION, size=n)
    answers = (rng.random((n, 1)) > answer_probs(scenario, index).cumsum(axis=1)[:, :-1]).sum(axis=1)

    def scores(letters, format_logprob):
        return Scores(letters, answers, format_logprob)

    before = scores(*model_before(scenario, index))
    lucks = enumerate(rng.normal(size=scenario.seeds))
    return [Pair(before, scores(*model_after(scenario, index, luck)), seed) for seed, luck in lucks]


def coverage(scenario, n, trials, rng):
    """The share of intervals that hold the truth, by (metric, "single" or "paired")."""
    held = {}
    before, changes = true_values(scenario)

    def record(key, low, high, true):
        held.setdefault(key, []).append(low - 1e-9 <= true <= high + 1e-9)

    for trial in range(trials):
        pairs = study(scenario, n, rng)
        for key, change in paired_changes(pairs).items():
            record((key, "paired"), change.low, change.high, changes[key])
        trained = trial % 2 and scenario.seeds == 1  # Single intervals take the two models in turn.
        measured = measure_scores(pairs[0].after if trained else pairs[0].before, only=SINGLE)
        for key, interval in measured.intervals.items():
            if interval is not None:
                record((key, "single"), *interval, before[key] + trained * changes[key])
    return {key: np.mean(each) for key, each in held.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "n"),
    [
        ("large rise", 50),
        ("repair", 300),
        ("slight rise", 1000),
        ("underconfidence", 50),
        ("gaps of mixed sign", 100),
        ("two calibrated models", 100),
        ("accuracy near 1", 50),
        ("accuracy near 0", 50),
        ("heavy tails", 50),
        ("two seeds", 100),
    ],
)
def test_every_interval_holds_the_truth_at_least_92_times_in_100(name, n):
    shares = coverage(SCENARIOS[name], n, trials=200, rng=np.random.default_rng(n))
    assert set(shares) == {(key, "single") for key in SINGLE} | {(key, "paired") for key in PAIRED}
    assert {key: share for key, share in shares.items() if share < 0.92} == {}


def test_a_rise_in_ece_of_a_fifth_is_shown_on_1000_questions():
    scenario, rng = Scenario(after=2.45), np.random.default_rng(0)
    assert true_values(scenario)[1]["ece"] == pytest.approx(0.2, abs=0.005)
    lows = [paired_changes(study(scenario, 1000, rng))["ece"].low for _ in range(20)]
    assert min(lows) > 0
    assert np.median(lows) > 0.1


def print_table(sizes=(50, 500, 5000), trials=500):
    """Print each interval's coverage at each size over all scenarios, and in its worst scenario."""
    rng = np.random.default_rng(1)
    found = [[coverage(scenario, n, trials, rng) for n in sizes] for scenario in SCENARIOS.values()]
    print("| Metric | Interval |", *(f"{n:,} questions |" for n in sizes), "Worst scenario |")
    print("| --- | --- |" + " ---: |" * (len(sizes) + 1))
    for kind, keys in (("single", SINGLE), ("paired", PAIRED)):
        for key in keys:
            shares = np.array([[each[key, kind] for each in by_size] for by_size in found])
            cells = [*shares.mean(axis=0), shares.mean(axis=1).min()]
            print(f"| `{key}` | {kind} |", *(f"{cell:.1%} |" for cell in cells))


if __name__ == "__main__":
    print_table()
