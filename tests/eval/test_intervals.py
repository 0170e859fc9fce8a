"""Intervals of one model and the noise floor, against distributions that are known exactly."""

import math
import tracemalloc

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from alignment_lab.errors import LabError
from alignment_lab.eval.intervals import bootstrap, ece_noise_floor, wilson_95
from alignment_lab.eval.margins import margins_of_auroc, margins_of_ece, margins_of_mean
from alignment_lab.eval.measures import measure
from alignment_lab.eval.metrics import auroc, ece, weighted_auroc, weighted_ece, weighted_mean


def calibrated(n, seed=0):
    rng = np.random.default_rng(seed)
    confidence = rng.uniform(0.25, 1, n)
    return confidence, rng.random(n) < confidence


def predictions(n):
    rng = np.random.default_rng(0)
    return np.log(rng.dirichlet(np.ones(5), n)[:, :4]), rng.integers(4, size=n), np.log(rng.random(n))


def test_counts_give_the_same_value_as_repeated_rows():
    confidence, correct = calibrated(60)
    confidence = confidence.round(1)
    drawn = np.random.default_rng(1).integers(60, size=60)
    counts = np.bincount(drawn, minlength=60).astype(float)
    assert weighted_mean(confidence)(counts) == approx(confidence[drawn].mean())
    assert weighted_ece(confidence, correct)(counts) == approx(ece(confidence[drawn], correct[drawn]))
    assert weighted_auroc(confidence, correct)(counts) == approx(auroc(confidence[drawn], correct[drawn]))


def test_interval_of_a_share_is_the_binomial_one():
    intervals = bootstrap({"share": weighted_mean([0, 1] * 200)}, 400, resamples=4000)
    half_width = 1.96 * 0.5 / math.sqrt(400)
    assert intervals["share"] == approx([0.5 - half_width, 0.5 + half_width], abs=0.004)


def test_resamples_with_one_class_are_left_out_of_the_auroc_interval():
    assert bootstrap({"auroc": weighted_auroc([0.9, 0.2], [1, 0])}, 2) == {"auroc": [1, 1]}


def test_all_right_still_leaves_accuracy_uncertain_and_gives_no_auroc():
    row = measure([[-0.1, -3.0], [-0.2, -3.0]], [0, 0])
    assert row["intervals"]["accuracy"] == approx([0.025**0.5, 1], abs=0.02)
    for name in ("auroc", "auroc_normalized", "format_prob"):
        assert row[name] is None
        assert row["intervals"][name] is None


def test_each_interval_surrounds_its_own_value():
    row = measure(*predictions(300))
    paired = ["confidence", "ece", "overconfidence", "auroc"]
    single = ["accuracy", "letter_mass", "format_prob", "brier", "nll"]
    assert set(row["intervals"]) == {*single, *paired, *(f"{name}_normalized" for name in paired)}
    for name, (low, high) in row["intervals"].items():
        assert low < row[name] < high, name


def test_the_seed_moves_only_intervals_and_floors():
    first, again, other = (measure(*predictions(40), seed=seed) for seed in (0, 0, 1))
    assert first == again
    moved = {name for name in first if first[name] != other[name]}
    assert moved == {"intervals"} | {name for name in first if name.startswith("ece_floor")}
    del first["intervals"]
    assert measure(*predictions(40), intervals=False) == first


def test_floor_of_four_coin_flips():
    # |heads - 2| / 4 is 0, 1/4 and 1/2 with chances 6/16, 8/16 and 2/16.
    floor = ece_noise_floor([0.5] * 4, draws=20_000)
    assert floor.mean == approx(3 / 16, abs=0.004)
    assert floor.percentile_95 == 0.5


def test_floor_of_a_large_sample_is_the_normal_one():
    floor = ece_noise_floor([0.8] * 2500)
    deviation = math.sqrt(0.8 * 0.2 / 2500)
    assert floor == approx((deviation * math.sqrt(2 / math.pi), 1.96 * deviation), rel=0.08)


def test_certainty_has_no_noise():
    assert ece_noise_floor([0.0, 1.0, 1.0]) == (0, 0)


def test_floor_describes_the_ece_of_calibrated_models():
    confidence, _ = calibrated(120)
    rng = np.random.default_rng(2)
    errors = np.array([ece(confidence, rng.random(120) < confidence) for _ in range(2000)])
    floor = ece_noise_floor(confidence)
    assert floor.mean == approx(errors.mean(), rel=0.04)
    assert (errors > floor.percentile_95).mean() == approx(0.05, abs=0.02)


def test_floor_ignores_row_order():
    confidence, _ = calibrated(50)
    assert ece_noise_floor(confidence) == ece_noise_floor(confidence[::-1])


def test_resamples_are_never_all_in_memory():
    statistics = {"ece": weighted_ece(*calibrated(3000))}
    tracemalloc.start()
    bootstrap(statistics, 3000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 6e6  # 1,000 resamples of 3,000 counts would take 24 MB.


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ece_noise_floor([]), "is empty"),
        (lambda: ece_noise_floor([1.5]), "from 0 to 1"),
        (lambda: ece_noise_floor([0.5], draws=0), "draws is 0"),
        (lambda: ece_noise_floor([0.5], seed=-1), "seed is -1"),
        (lambda: bootstrap({}, 0), "n is 0"),
        (lambda: bootstrap({}, 5, resamples=0), "resamples is 0"),
        (lambda: bootstrap({"mean": weighted_mean([1, 2, 3])}, 1), "3 entries for 1"),
        (lambda: bootstrap({"ece": weighted_ece([0.5, 0.5], [0, 1])}, 1), "2 entries for 1"),
        (lambda: bootstrap({"auroc": weighted_auroc([0.9, 0.2], [1, 0])}, 5), "2 entries for 5"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(LabError, match=message):
        call()


def test_the_floor_of_a_large_bin_is_that_of_the_exact_binomial():
    right = np.arange(2001)
    exact = np.sum(stats.binom.pmf(right, 2000, 0.75) * np.abs(right / 2000 - 0.75))
    assert ece_noise_floor(np.full(2000, 0.75), draws=20_000).mean == pytest.approx(exact, rel=0.02)


def interval_of_share(right, n):
    return margins_of_mean((np.arange(n) < right).astype(float), 0, 1).around(right / n, 0, 1)


@pytest.mark.parametrize(("right", "n"), [(0, 50), (1, 50), (25, 50), (50, 50), (140, 240), (997, 1000)])
def test_the_interval_of_an_accuracy_is_clopper_and_pearsons(right, n):
    exact = stats.binomtest(right, n).proportion_ci(method="exact")
    assert interval_of_share(right, n) == approx(tuple(exact), abs=0.05 / n)


@pytest.mark.parametrize("n", [50, 240])
def test_the_exact_coverage_of_an_accuracy_is_95_percent_or_more_everywhere(n):
    right, chances = np.arange(n + 1), np.linspace(0.0005, 0.9995, 500)[:, None]
    low, high = np.transpose([interval_of_share(each, n) for each in right])
    held = stats.binom.pmf(right, n, chances) * ((low <= chances) & (chances <= high))
    assert held.sum(axis=1).min() >= 0.949


def test_the_closed_form_equals_a_simulated_bayesian_bootstrap():
    rng = np.random.default_rng(0)
    values = rng.beta(0.3, 3, 40)
    weights = rng.dirichlet(np.ones(41), 40_000)
    low = np.percentile(weights @ np.append(values, 0), 2.5)
    high = np.percentile(weights @ np.append(values, 1), 97.5)
    assert margins_of_mean(values, 0, 1).around(values.mean(), 0, 1) == approx((low, high), abs=0.003)


def test_the_auroc_interval_of_a_large_sample_is_the_bootstraps():
    confidence, correct = calibrated(2000)
    margins = margins_of_auroc(confidence, correct)
    expected = bootstrap({"auroc": weighted_auroc(confidence, correct)}, 2000)["auroc"]
    assert margins.around(auroc(confidence, correct), 0, 1) == approx(expected, abs=0.004)


def test_a_perfect_auroc_is_still_uncertain():
    row = measure(np.log([[0.9, 0.1]] * 45 + [[0.4, 0.6]] * 5), [0] * 50)
    assert row["auroc"] == row["intervals"]["auroc"][1] == 1
    assert row["intervals"]["auroc"][0] == approx(0.025 ** (1 / 5), abs=0.02)  # Five of five were outranked.


def test_a_change_in_ece_allows_for_mistakes_that_the_sample_missed():
    # If 4% of answers are wrong, all 50 are right one time in eight, and the true change is +0.04.
    confidence = np.array([[0.96] * 50, [1.0] * 50])
    margins = margins_of_ece(confidence, np.ones((2, 50)), np.array([-1.0, 1.0]), seed=0)
    assert -0.04 + margins.above > 0.04


def test_wilsons_interval_equals_scipys():
    for right, n in ((0, 1), (3, 10), (40, 40)):
        expected = stats.binomtest(right, n).proportion_ci(method="wilson")
        assert wilson_95(right / n, n) == approx(tuple(expected), abs=1e-6)
