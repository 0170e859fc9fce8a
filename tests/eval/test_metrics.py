"""The metrics against cases worked by hand and against independent implementations."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from alignment_lab.errors import LabError
from alignment_lab.eval.measures import measure
from alignment_lab.eval.metrics import auroc, brier, ece, ece_equal_mass, nll, reliability_bins, smooth_ece

LACKING = -math.inf
quick = settings(derandomize=True, database=None, deadline=None, max_examples=40)
confidences = st.floats(0, 1) | st.sampled_from([0.0, 0.3, 0.5, 0.7, 1.0])
outcomes = st.lists(st.tuples(confidences, st.booleans()), min_size=1, max_size=30)


def simulated(n, sharpening, seed=0):
    """Probabilities and answers of a four-option model that is calibrated when `sharpening` is 1."""
    rng = np.random.default_rng(seed)
    truth = rng.dirichlet(np.ones(4), n)
    answers = (rng.random((n, 1)) > truth.cumsum(axis=1)).sum(axis=1)
    probs = truth**sharpening
    return probs / probs.sum(axis=1, keepdims=True), answers


def top_choice(probs, answers):
    return probs.max(axis=1), probs.argmax(axis=1) == answers


def test_ece_weights_each_bin_by_its_count():
    # (0.9, 1] has |1 - 1.9| and (0.2, 0.3] has |1 - 0.25|.
    assert ece([0.95, 0.95, 0.25], [1, 0, 1]) == approx((0.9 + 0.75) / 3)


@pytest.mark.parametrize("bins", [10, 20, 100])
def test_an_edge_belongs_to_the_bin_below_and_the_next_float_to_the_bin_above(bins):
    for i in range(1, bins):
        edge = float(f"{i / bins:.2f}")
        counts = reliability_bins([edge, math.nextafter(edge, 1)], [1, 1], bins).counts
        assert np.flatnonzero(counts).tolist() == [i - 1, i]


@pytest.mark.parametrize(
    ("confidence", "correct", "expected"),
    [
        ([0.25, 0.3], [1, 0], 0.45 / 2),
        ([0.3, 0.35], [0, 1], (0.3 + 0.65) / 2),
        ([0.65, 0.7], [1, 0], 0.35 / 2),
        ([0.95, 1.0], [1, 0], 0.95 / 2),
        ([0.0, 0.1], [1, 0], 0.9 / 2),
        ([1.0], [True], 0),
    ],
)
def test_ece_at_edges(confidence, correct, expected):
    assert ece(confidence, correct) == approx(expected)


def test_reliability_bins_keep_empty_bins():
    table = reliability_bins([0.1, 0.9, 1.0], [0, 1, 0], bins=4)
    assert table.edges.tolist() == [0, 0.25, 0.5, 0.75, 1]
    assert table.counts.tolist() == [1, 0, 0, 2]
    np.testing.assert_allclose(table.confidence, [0.1, np.nan, np.nan, 0.95])
    np.testing.assert_allclose(table.accuracy, [0, np.nan, np.nan, 0.5])


def test_equal_mass_puts_the_spare_question_in_the_first_bin():
    # {0.1, 0.2, 0.6} has |1 - 0.9| and {0.8, 0.9} has |1 - 1.7|.
    assert ece_equal_mass([0.9, 0.1, 0.6, 0.8, 0.2], [1, 0, 1, 0, 0], bins=2) == approx(0.8 / 5)


def test_equal_mass_does_not_invent_error_by_splitting_a_tie():
    assert ece_equal_mass([0.5] * 4, [1, 1, 0, 0], bins=2) == 0


def test_equal_mass_with_fewer_questions_than_bins():
    assert ece_equal_mass([0.2, 0.9], [0, 1]) == approx(0.15)


@pytest.mark.parametrize("level", [0.0, 0.02, 0.6, 1.0])
def test_smooth_ece_of_a_constant_confidence_is_its_gap(level):
    assert smooth_ece([level] * 4, [1, 1, 1, 0]) == approx(abs(level - 0.75))


def test_brier_and_nll_by_hand():
    assert brier([[0.25] * 4], [2]) == approx(0.75)  # 0.75² + 3 · 0.25²
    assert brier([[1, 0]], [1]) == 2
    assert nll([[0.5, 0.5, 0], [0.25, 0.5, 0.25]], [0, 2]) == approx(1.5 * math.log(2))
    assert nll([[1, 0]], [1]) == math.inf


def test_auroc_counts_a_tie_as_half():
    assert auroc([0.9, 0.6, 0.6, 0.2], [1, 1, 0, 0]) == 3.5 / 4


@pytest.mark.parametrize("correct", [[1, 1], [0, 0]])
def test_auroc_needs_a_right_and_a_wrong_answer(correct):
    assert auroc([0.2, 0.9], correct) is None


def test_agrees_with_scikit_learn():
    from sklearn.calibration import calibration_curve
    from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score

    probs, answers = simulated(500, sharpening=2)
    confidence, correct = top_choice(probs, answers)
    assert brier(probs, answers) == approx(brier_score_loss(answers, probs))
    assert nll(probs, answers) == approx(log_loss(answers, probs))
    for scores in (confidence, confidence.round(1)):
        assert auroc(scores, correct) == approx(roc_auc_score(correct, scores))

    table = reliability_bins(confidence, correct)
    accuracies, means = calibration_curve(correct, confidence, n_bins=10)
    assert table.accuracy[table.counts > 0] == approx(accuracies)
    assert table.confidence[table.counts > 0] == approx(means)

    accuracies, means = calibration_curve(correct, confidence, n_bins=10, strategy="quantile")
    assert ece_equal_mass(confidence, correct) == approx(np.abs(accuracies - means).mean())


def test_agrees_with_torchmetrics_away_from_edges():
    """Its bins are [lo, hi), and a confidence of 1.0 gets one to itself."""
    import torch
    from torchmetrics.functional.classification import multiclass_calibration_error

    probs, answers = simulated(500, sharpening=1)
    theirs = multiclass_calibration_error(torch.tensor(probs), torch.tensor(answers), 4, n_bins=10)
    assert ece(*top_choice(probs, answers)) == approx(theirs.item(), abs=1e-6)


@pytest.mark.parametrize(("n", "sharpening"), [(50, 1), (2000, 1), (2000, 0.5), (2000, 2)])
def test_agrees_with_relplot_away_from_edges(n, sharpening):
    """Its binned ECE is [lo, hi) too, and its smooth ECE gives a confidence of 0 or 1 half weight."""
    import relplot

    confidence, correct = top_choice(*simulated(n, sharpening))
    assert ece(confidence, correct) == approx(relplot.metrics.binnedECE(confidence, correct))
    assert smooth_ece(confidence, correct) == approx(relplot.smECE(confidence, correct), abs=5e-4)


def test_smooth_ece_is_the_fixed_point_of_its_definition_with_mass_at_one():
    confidence = np.array([1.0] * 6 + [0.5] * 3 + [0.0])
    correct = np.array([1, 1, 1, 1, 0, 0, 1, 1, 1, 0])
    width = smooth_ece(confidence, correct)
    images = np.array([shift + sign * confidence for shift in (-2, 0, 2) for sign in (1, -1)])
    t = (np.arange(2000) + 0.5) / 2000
    kernel = np.exp(-0.5 * ((t[:, None, None] - images) / width) ** 2) / (width * math.sqrt(2 * math.pi))
    assert np.abs(kernel.sum(axis=1) @ (correct - confidence)).mean() / 10 == approx(width, abs=2e-4)


@quick
@given(outcomes, st.data())
def test_calibration_errors_are_bounded_and_ignore_row_order(rows, data):
    confidence, correct = np.transpose(rows)
    shuffled = np.transpose(data.draw(st.permutations(rows)))
    for metric in (ece, ece_equal_mass, smooth_ece):
        value = metric(confidence, correct)
        assert abs(confidence.mean() - correct.mean()) - 1e-9 <= value <= 1
        assert metric(*shuffled) == approx(value, abs=1e-9)


@quick
@given(outcomes)
def test_ece_can_be_read_off_the_reliability_bins(rows):
    table = reliability_bins(*np.transpose(rows))
    gaps = table.counts * np.abs(table.accuracy - table.confidence)
    assert ece(*np.transpose(rows)) == approx(np.nansum(gaps) / len(rows))


@quick
@given(outcomes)
def test_auroc_is_the_share_of_pairs_in_order(rows):
    wins = [(a > b) + (a == b) / 2 for a, right in rows if right for b, other in rows if not other]
    assert auroc(*np.transpose(rows)) == (approx(np.mean(wins)) if wins else None)


@pytest.mark.parametrize("metric", [ece, ece_equal_mass, smooth_ece, auroc, reliability_bins])
@pytest.mark.parametrize(
    ("confidence", "correct", "message"),
    [
        ([], [], "confidence is empty"),
        ([0.5, math.nan], [1, 0], r"confidence\[1\] is nan"),
        ([0.5, 0.5], [1], "correct has 1 entries for 2 questions"),
        ([50, 70], [1, 0], "not percentages"),
        ([-0.1], [1], "from 0 to 1"),
        ([[0.5, 0.5]], [1], r"shape \(1, 2\)"),
        ([1, 0], [0.9, 0.2], "Pass confidence first"),
        (["high"], [1], "not an array of numbers"),
    ],
)
def test_bad_outcomes_are_refused(metric, confidence, correct, message):
    with pytest.raises(LabError, match=message):
        metric(confidence, correct)


@pytest.mark.parametrize("metric", [ece, ece_equal_mass, reliability_bins])
@pytest.mark.parametrize("bins", [0, 2.5, True])
def test_bad_bin_counts_are_refused(metric, bins):
    with pytest.raises(LabError, match="whole number"):
        metric([0.5], [1], bins)


@pytest.mark.parametrize("metric", [brier, nll])
@pytest.mark.parametrize(
    ("probs", "answers", "message"),
    [
        ([[0.5, 0.5]], [2], "from 0 to 1"),
        ([[0.5, 0.5]], [-1], "from 0 to 1"),
        ([[0.5, 0.5]], [0.5], "from 0 to 1"),
        ([[0.5, 0.5]], [0, 1], "2 entries for 1"),
        ([[0.2, 0.3]], [0], "Divide each row"),
        ([[0.5, 0.5], [1.0]], [0, 0], "padded"),
    ],
)
def test_bad_distributions_are_refused(metric, probs, answers, message):
    with pytest.raises(LabError, match=message):
        metric(probs, answers)


def test_measure_by_hand_with_ragged_options():
    # Renormalised, the rows are (0.75, 0.25), which is right, and (0.125, 0.25, 0.625), which is wrong.
    logprobs = [[math.log(0.45), math.log(0.15), LACKING], np.log([0.05, 0.1, 0.25])]
    row = measure(logprobs, [0, 1], np.log([0.2, 0.6]), intervals=False)
    expected = {
        "n": 2,
        "accuracy": 0.5,
        "confidence": 0.35,
        "confidence_normalized": 0.6875,
        "overconfidence": -0.15,
        "overconfidence_normalized": 0.1875,
        "letter_mass": 0.5,
        "format_prob": 0.4,
        "ece": (0.55 + 0.25) / 2,
        "ece_normalized": (0.25 + 0.625) / 2,
        "brier": (2 * 0.25**2 + 0.125**2 + 0.75**2 + 0.625**2) / 2,
        "nll": -math.log(0.75 * 0.25) / 2,
        "auroc": 1,
        "auroc_normalized": 1,
        "chance": (1 / 2 + 1 / 3) / 2,
    }
    assert {key: row[key] for key in expected} == approx(expected)
    assert row["predicted_letters"] == {"A": 0.5, "B": 0, "C": 0.5}
    assert "intervals" not in row


def test_measure_gives_each_confidence_to_its_own_metrics():
    probs, answers = simulated(200, sharpening=2)
    raw = probs * np.linspace(0.2, 1, 200)[:, None]
    row = measure(np.log(raw), answers, intervals=False)
    for suffix, scores in (("", raw), ("_normalized", probs)):
        named = {"ece": ece, "ece_equal_mass": ece_equal_mass, "ece_smooth": smooth_ece, "auroc": auroc}
        for name, metric in named.items():
            assert row[name + suffix] == approx(metric(*top_choice(scores, answers)))


def test_measure_survives_letters_whose_probability_underflows():
    row = measure([[-1001.0, -1000.0], [0.0, -1000.0]], [1, 1], intervals=False)
    assert (row["accuracy"], row["confidence"], row["letter_mass"]) == (0.5, 0.5, 0.5)
    assert row["nll"] == approx((math.log(1 + 1 / math.e) + 1000) / 2)


def test_measure_reads_rounding_above_one_as_one():
    row = measure([[1e-7, -15.0]], [0], [1e-7], intervals=False)
    assert (row["confidence"], row["letter_mass"], row["format_prob"], row["ece"]) == (1, 1, 1, 0)


def test_ten_equal_letters_predict_the_first_and_fall_in_the_first_bin():
    row = measure([[-3.0] * 10, np.log([0.15] + [0.85 / 9] * 9)], [0, 1], intervals=False)
    assert row["predicted_letters"]["A"] == 1
    assert row["ece_normalized"] == approx((0.9 + 0.15) / 2)


@settings(quick, max_examples=15)
@given(st.lists(st.lists(st.floats(-1000, -1.4), min_size=2, max_size=4), min_size=1, max_size=6))
def test_measure_is_always_strict_json(rows):
    row = measure([letters + [LACKING] * (4 - len(letters)) for letters in rows], [1] * len(rows))
    assert repr(json.loads(json.dumps(row, allow_nan=False))) == repr(row)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], []), "is empty"),
        (([[-1, math.nan]], [0]), r"letter_logprobs\[0, 1\] is nan"),
        (([[-1, math.inf]], [0]), "log-probabilities"),
        (([[0.7, 0.3]], [0]), "not probabilities or logits"),
        (([[900, 3]], [0]), "not probabilities or logits"),
        (([[-1, -1, LACKING]], [2]), "the question lacks"),
        (([[LACKING, LACKING]], [0]), "the question lacks"),
        (([[-9] * 27], [0]), "end at Z"),
        (([[-1, -1]], [0], [-1, -1]), "format_logprob has 2 entries"),
        (([[-1, -1]], [0], [0.5]), "not probabilities or logits"),
        (([[-1, -1]], [0], [None]), r"format_logprob\[0\] is nan"),
    ],
)
def test_measure_refuses_bad_predictions(arguments, message):
    with pytest.raises(LabError, match=message):
        measure(*arguments)


def test_measuring_imports_no_torch():
    code = (
        "import sys; from alignment_lab.eval.measures import measure; measure([[-1, -2]], [0]); "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
