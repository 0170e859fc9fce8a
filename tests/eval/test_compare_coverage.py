"""How often the paired intervals hold the truth. Run this file for the table in docs/comparing.md."""

from functools import cache

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, log_softmax, rel_entr, softmax

from alignment_lab.eval.intervals import student_95, wilson_95
from alignment_lab.eval.paired import Pair, Scores, paired_changes

METRICS = ("accuracy", "confidence", "overconfidence", "format_prob", "drift", "ece")
CALIBRATED, OVERCONFIDENT = 1.0, 2.0


def questions(rng, n):
    """Calibrated logits, answers drawn from them, and each question's own response to training."""
    logits = 1.5 * rng.normal(size=(n, 4))
    answers = (rng.random((n, 1)) > softmax(logits, axis=1).cumsum(axis=1)).sum(axis=1)
    return logits, answers, rng.normal(size=(n, 4)), rng.normal(size=n)


def base(asked, sharpness):
    logits, answers, _, identifier = asked
    return Scores(log_softmax(sharpness * logits, axis=1), answers, np.log(expit(identifier)))


def tuned(asked, sharpness, luck, rng):
    """Training sharpens the logits and disturbs them, by amounts that depend on the seed's `luck`."""
    logits, answers, response, identifier = asked
    disturbed = logits + 0.4 * np.exp(luck) * (response + rng.normal(size=logits.shape))
    letters = log_softmax(1.5 * np.exp(luck) * sharpness * disturbed, axis=1)
    return Scores(letters, answers, np.log(expit(identifier + 1 + luck)))


def plain_figures(scores, before):
    probs = np.exp(scores.letter_logprobs)
    confidence, correct = probs.max(axis=1), probs.argmax(axis=1) == scores.answers
    gaps, _ = np.histogram(confidence, np.linspace(0, 1, 11), weights=correct - confidence)
    drift = rel_entr(np.exp(before.letter_logprobs), probs).sum(axis=1).mean()
    identifier = np.exp(scores.format_logprob).mean()
    means = [correct.mean(), confidence.mean(), (confidence - correct).mean()]
    return np.array([*means, identifier, drift, np.abs(gaps).sum() / len(probs)])


@cache
def truth(sharpness, seed_sd, population):
    """Over a large population of questions, and by quadrature over all seeds."""
    rng = np.random.default_rng(99)
    asked = questions(rng, population)
    before = base(asked, sharpness)
    lucks, weights = np.polynomial.hermite_e.hermegauss(5 if seed_sd else 1)
    after = [plain_figures(tuned(asked, sharpness, seed_sd * luck, rng), before) for luck in lucks]
    return np.average(after, axis=0, weights=weights) - plain_figures(before, before)


def simulate(n, seeds, seed_sd, sharpness, trials, population=100_000):
    """Each metric's coverage, then the true change in ECE and the mean error of its estimate."""
    rng, true = np.random.default_rng(0), truth(sharpness, seed_sd, population)
    covered, errors = [], []
    for _ in range(trials):
        asked = questions(rng, n)
        before = base(asked, sharpness)
        lucks = seed_sd * rng.normal(size=seeds)
        found = paired_changes(
            [Pair(before, tuned(asked, sharpness, x, rng), i) for i, x in enumerate(lucks)]
        )
        covered.append(
            [found[m].low <= value <= found[m].high for m, value in zip(METRICS, true, strict=True)]
        )
        errors.append(found["ece"].value - true[-1])
    return dict(zip(METRICS, np.mean(covered, axis=0), strict=True)), true[-1], np.mean(errors)


def test_one_seeds_intervals_cover_its_own_change_about_95_times_in_100():
    coverage, _, _ = simulate(200, 1, 0, OVERCONFIDENT, trials=300)
    assert all(0.91 <= share <= 0.99 for share in coverage.values()), coverage


@pytest.mark.parametrize("seeds", [2, 3])
def test_a_few_seeds_are_enough_to_cover_the_mean_over_all_seeds(seeds):
    coverage, _, _ = simulate(200, seeds, 0.2, OVERCONFIDENT, trials=200)
    assert min(coverage.values()) >= 0.89, coverage


def false_alarms(n, trials):
    """How often ECE is said to differ between two calibrated models, one of which spreads over more bins."""
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(trials):
        informed = base(questions(rng, n), CALIBRATED)
        guessing = Scores(log_softmax(1e-3 * rng.normal(size=(n, 4)), axis=1), informed.answers)
        alarms += paired_changes([Pair(guessing, informed)])["ece"].direction != 0
    return alarms / trials


def test_the_interval_allows_for_the_bias_of_a_calibrated_models_ece():
    coverage, true, bias = simulate(160, 1, 0, CALIBRATED, trials=200)
    assert -true < bias < -0.03
    assert coverage["ece"] >= 0.78
    assert false_alarms(160, trials=200) <= 0.09


def test_four_answers_won_and_none_lost_show_no_difference_as_in_the_exact_test():
    def answering(right):
        return Scores(np.log([[0.6, 0.4]] * right + [[0.4, 0.6]] * (160 - right)), np.zeros(160, int))

    for won in (0, 4, 8):
        change = paired_changes([Pair(answering(80), answering(80 + won))])["accuracy"]
        assert change.direction == (won > 0 and stats.binomtest(won, won).pvalue < 0.05)
        assert change.low < change.value < change.high


def test_the_quantiles_equal_scipys():
    for degrees in (1, 2, 3, 9, 159, 14041):
        assert student_95(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-5)
    for right, n in ((0, 1), (3, 10), (40, 40)):
        expected = stats.binomtest(right, n).proportion_ci(method="wilson")
        assert wilson_95(right / n, n) == pytest.approx(tuple(expected), abs=1e-6)


if __name__ == "__main__":
    one_seed = [(n, 1, 0, sharpness) for sharpness in (OVERCONFIDENT, CALIBRATED) for n in (20, 160, 1000)]
    several = [(1, 0.2), (2, 0.2), (3, 0.2), (5, 0.2), (3, 0)]
    for case in [*one_seed, *((160, *each, OVERCONFIDENT) for each in several)]:
        shares, change, error = simulate(*case, trials=1000, population=1_000_000)
        print(
            *case, *(f"{share:.0%}" for share in shares.values()), f"{change:.3f}", f"{error:+.3f}", sep=" | "
        )
    print("False alarms:", {n: false_alarms(n, 1000) for n in (20, 160, 1000)})
