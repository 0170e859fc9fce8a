"""Measurements of one model and of a change: their keys, their inputs, and what must hold of any interval."""

import json
import subprocess
import sys

import numpy as np
import pytest
from pytest import approx
from scipy import stats
from scipy.special import log_softmax, rel_entr, softmax

from alignment_lab.errors import LabError
from alignment_lab.eval.estimators import Mean
from alignment_lab.eval.measures import Measurements, measure, measure_change, measure_scores
from alignment_lab.eval.paired import Pair, answer_drift, paired_changes
from alignment_lab.eval.registry import METRICS, Metric
from alignment_lab.eval.scores import Calibrated, Scores

COMPARED = ("accuracy", "confidence", "overconfidence", "ece", "nll", "brier", "format_prob", "letter_mass")


def model(seed, n=80, sharpness=1.0):
    """Scores on fixed questions, of which every third has three options and the rest four."""
    rng = np.random.default_rng(seed)
    logits = sharpness * rng.normal(size=(n, 5))
    logits[::3, 3] = -np.inf
    return Scores(log_softmax(logits, axis=1)[:, :4], np.arange(n) % 3, np.log(rng.random(n)))


def change(before, after):
    return measure_change(
        before.letter_logprobs,
        after.letter_logprobs,
        before.answers,
        format_before=before.format_logprob,
        format_after=after.format_logprob,
    )


def answering(right, n=160):
    return Scores(np.log([[0.6, 0.4]] * right + [[0.4, 0.6]] * (n - right)), np.zeros(n, int))


def test_a_change_is_the_difference_of_what_measure_gives():
    before, after = model(0), model(1)
    row, first, second = change(before, after), measure_scores(before), measure_scores(after)
    ends = ("", "_baseline", "_change", "_change_low", "_change_high")
    assert set(row) == {key + end for key in COMPARED for end in ends} | {"drift", "drift_low", "drift_high"}
    for key in COMPARED:
        assert (row[f"{key}_baseline"], row[key]) == (first[key], second[key])
        assert row[f"{key}_change"] == second[key] - first[key]
    divergences = rel_entr(softmax(before.letter_logprobs, axis=1), softmax(after.letter_logprobs, axis=1))
    assert row["drift"] == approx(divergences.sum(axis=1).mean())


@pytest.mark.parametrize("n", [2, 3, 20, 300])
@pytest.mark.parametrize("sharpness", [0.0, 1.0, 1000.0])
def test_every_interval_is_finite_and_holds_its_own_value(n, sharpness):
    before, after = model(0, n), model(1, n, sharpness)
    measured = measure_scores(after)
    json.dumps([measured.to_json(), change(before, after)], allow_nan=False)
    for key, interval in measured.intervals.items():
        assert (interval is None) == (measured[key] is None)
        assert interval is None or interval.low <= measured[key] <= interval.high, key
    for key, each in paired_changes([Pair(before, after)]).items():
        assert each.low <= each.value <= each.high, key


def test_a_model_does_not_differ_from_itself():
    changes = paired_changes([Pair(model(0), model(0), seed) for seed in (0, 1)])
    assert set(changes) == {*COMPARED, "drift"}
    for each in changes.values():
        assert each.low <= each.value == each.direction == 0 <= each.high


def test_the_order_of_the_questions_does_not_matter():
    before, after, order = model(0), model(1), np.random.default_rng(2).permutation(80)
    assert change(before.take(order), after.take(order)) == approx(change(before, after), abs=1e-7)
    shuffled = measure_scores(after.take(order))
    for key, interval in measure_scores(after).intervals.items():
        assert shuffled.intervals[key] == approx(interval, abs=1e-7)


def test_a_paired_interval_on_many_questions_is_the_paired_t_interval():
    before, after = model(0, 5000), model(1, 5000)
    expected = stats.ttest_rel(after.confidence, before.confidence).confidence_interval()
    found = paired_changes([Pair(before, after)])["confidence"]
    assert (found.low, found.high) == approx(tuple(expected), abs=4e-4)


@pytest.mark.parametrize("won", [0, 4, 5, 6, 8])
def test_answers_won_with_none_lost_are_judged_as_by_the_exact_test(won):
    found = paired_changes([Pair(answering(80), answering(80 + won))])["accuracy"]
    assert found.direction == (won > 0 and stats.binomtest(won, won).pvalue < 0.05)
    assert found.low < found.value < found.high


@pytest.mark.parametrize("repeat", ["seed", "draw"])
def test_repeats_that_disagree_give_students_interval(repeat):
    won, before = [2000, 3000, 5000], answering(0, 20_000)
    pairs = [Pair(before, answering(each, 20_000), **{repeat: each}) for each in won]
    expected = stats.ttest_1samp(np.divide(won, 20_000), 0).confidence_interval()
    found = paired_changes(pairs)["accuracy"]
    assert (found.low, found.high) == approx(tuple(expected), abs=1e-3)


def test_one_question_gives_a_change_without_an_interval():
    row = measure_change(np.log([[0.6, 0.4]]), np.log([[0.3, 0.7]]), [1])
    assert (row["accuracy_change"], row["accuracy_change_low"], row["format_prob"]) == (1, None, None)


def test_calibration_changes_confidence_and_leaves_the_models_own_metrics():
    raw = model(0)
    logprobs = log_softmax(raw.letter_logprobs / 2, axis=1)
    calibrated = Calibrated(np.exp(logprobs).max(axis=1), logprobs)
    found = measure_scores(Scores(raw.letter_logprobs, raw.answers, raw.format_logprob, calibrated))
    for key in ("confidence", "ece", "auroc", "nll", "brier"):
        assert found[key] == approx(measure(logprobs, raw.answers)[key])
    for key in ("confidence", "ece", "ece_floor"):
        assert found[key] == found[f"{key}_normalized"]
    for key in ("accuracy", "letter_mass", "format_prob"):
        assert found[key] == measure_scores(raw)[key]


def test_a_confidence_alone_gives_no_nll_brier_or_drift():
    raw = model(0)
    after = Scores(raw.letter_logprobs, raw.answers, raw.format_logprob, Calibrated(np.full(80, 0.5), None))
    found = measure_scores(after.take(np.arange(9)))
    assert (found["confidence"], found["nll"], found["brier"], found.intervals["nll"]) == (0.5, *[None] * 3)
    assert set(paired_changes([Pair(raw, after)])) == set(COMPARED) - {"nll", "brier"}
    with pytest.raises(LabError, match="every option"):
        answer_drift(raw, after)


def test_taking_questions_drops_only_the_padding_that_none_needs():
    assert model(0).take(np.array([0, 3])).letter_logprobs.shape == (2, 3)
    gapped = Scores(np.array([[-1.0, -np.inf, -1.0]]), np.array([2]))
    assert gapped.take(np.array([0])).letter_logprobs.shape == (1, 3)


def test_measurements_come_back_from_a_larger_row():
    measured = measure_scores(model(0))
    row = json.loads(json.dumps(measured.to_json())) | {"task": "mmlu", "drift": 0.1}
    assert Measurements.from_json(row) == measured
    sparse = Measurements.from_json({"n": 3, "accuracy": 1.0})
    assert (sparse["accuracy"], sparse["ece"], sparse.intervals) == (1.0, None, {})


def test_only_the_metrics_asked_for_are_computed():
    found = measure_scores(model(0), only=["ece"], intervals=False)
    assert found.values == {"ece": measure_scores(model(0))["ece"]}
    assert "intervals" not in found.to_json()
    with pytest.raises(LabError, match="Did you mean 'accuracy'"):
        measure_scores(model(0), only=["acuracy"])


def test_a_new_metric_is_one_entry(monkeypatch):
    first = Metric(
        "picks_a", "share of A", "How often A is picked.", Mean(lambda s: 1.0 * (s.predicted == 0))
    )
    monkeypatch.setitem(METRICS, first.key, first)
    row = measure_scores(answering(40)).to_json()
    assert row["intervals"]["picks_a"][0] < row["picks_a"] == 0.25
    assert 0 < change(answering(40), answering(80))["picks_a_change_low"] < 0.25


@pytest.mark.parametrize(
    ("after", "formats", "message"),
    [
        ([[0.6, 0.4]], {}, "probability in after"),
        ([[-1, np.nan]], {}, r"after\[0, 1\] is nan"),
        ([[-1, -1], [-1, -1]], {}, "1 entries for 2 questions"),
        ([[-1, -np.inf]], {}, "same options"),
        ([[-2, -2, -2]], {}, "same options"),
        ([[-1, -1]], {"format_after": [-1]}, "Pass both, or neither"),
        ([[-1, -1]], {"format_before": [-1, -1], "format_after": [-1]}, "format_before has 2 entries"),
    ],
)
def test_measure_change_refuses_bad_input(after, formats, message):
    with pytest.raises(LabError, match=message):
        measure_change([[-1, -1]], after, [0], **formats)


def test_a_change_needs_no_slow_import():
    code = (
        "import sys; from alignment_lab.eval.measures import measure_change; "
        "measure_change([[-1, -2]] * 2, [[-2, -1]] * 2, [0, 1]); "
        "sys.exit(bool({'torch', 'scipy', 'pandas', 'sklearn'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
