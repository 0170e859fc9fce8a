"""Answer sets and thresholds keep their guarantees in a world whose truth is known."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binom

from alignment_lab.calibration import fit
from alignment_lab.calibration.decisions import fit_answer_sets, fit_threshold
from alignment_lab.calibration.methods import compacted, option_logprobs


def world(rng, count, sharpness=3.0, ragged=False):
    """Return the logits of a model that is too sharp, answers drawn from the truth, and the truth."""
    logits = rng.normal(0, 2.5, (count, 4))
    if ragged:
        logits[np.arange(4) >= rng.integers(2, 5, (count, 1))] = -np.inf
    answers = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return sharpness * logits, answers, softmax(logits, axis=1)


def probabilities(fitted, logits):
    return np.exp(option_logprobs(logits, fitted.apply(logits)))


def judged(fitted, logits, answers):
    return fitted.confidence(logits), (logits.argmax(axis=1) == answers).astype(float)


@pytest.mark.parametrize("planted", [0.5, 3.0])
def test_a_planted_temperature_is_recovered_from_1500_labels(planted):
    logits, answers, _ = world(np.random.default_rng(0), 1500, planted, ragged=True)
    assert fit("temperature", logits, answers=answers).temperature == pytest.approx(planted, rel=0.08)


def test_undo_is_exactly_one_for_an_untouched_model_and_is_otherwise_base_kl():
    start, _, _ = world(np.random.default_rng(0), 50, ragged=True)
    assert fit("undo", start - 2, base_logits=start).temperature == 1
    assert fit("undo", 2 * start, base_logits=start) == fit("base-kl", 2 * start, base_logits=start)


def test_the_curve_of_a_large_kernel_estimate_gives_its_confidences():
    logits, answers, _ = world(np.random.default_rng(0), 3000)
    whole = fit("kde", logits, answers=answers)
    curve = compacted(whole)
    assert len(curve.points) == 1001
    assert curve.confidence(logits[:300]) == pytest.approx(whole.confidence(logits[:300]), abs=1e-5)


def test_the_options_below_the_top_share_what_a_confidence_leaves():
    fitted = fit("isotonic", [[1.0, 0.0], [1.0, 0.0]], answers=[0, 1])  # The confidence is always a half.
    logits = np.array([[np.log(0.1), np.log(0.6), np.log(0.3), -np.inf]])
    assert probabilities(fitted, logits)[0] == pytest.approx([0.125, 0.5, 0.375, 0])


@pytest.mark.slow
@pytest.mark.parametrize(("count", "coverage"), [(19, 0.9), (100, 0.9), (333, 0.8), (750, 0.95)])
def test_the_sets_are_mapies(count, coverage):
    from mapie.classification import SplitConformalClassifier
    from sklearn.base import BaseEstimator, ClassifierMixin

    class Given(ClassifierMixin, BaseEstimator):
        def fit(self, probs, answers):
            self.classes_ = np.arange(4)
            return self

        def predict_proba(self, probs):
            return probs

        def predict(self, probs):
            return probs.argmax(axis=1)

    logits, answers, _ = world(np.random.default_rng(count), count + 500, sharpness=1.5)
    probs = softmax(logits, axis=1)
    theirs = SplitConformalClassifier(Given().fit(probs, answers), coverage, "lac", prefit=True)
    expected = theirs.conformalize(probs[:count], answers[:count]).predict_set(probs[count:])[1][:, :, 0]
    ours = fit_answer_sets(probs[:count], answers[:count], coverage)
    assert np.array_equal(ours.contain(probs[count:], np.isfinite(logits[count:])), expected)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["none", "temperature", "kde", "isotonic"])
def test_sets_cover_as_often_as_promised_with_ragged_options_and_ties(method):
    rng, covered = np.random.default_rng(1), []
    for _ in range(300):
        logits, answers, truth = world(rng, 278, ragged=True)
        logits = logits.round()
        probs = probabilities(fit(method, logits[:39], answers=answers[:39]), logits)
        sets = fit_answer_sets(probs[39:78], answers[39:78], 0.9)
        members = sets.contain(probs[78:], np.isfinite(logits[78:]))
        assert not members[np.isinf(logits[78:])].any()
        covered.append((members * truth[78:]).sum(axis=1).mean())
    assert np.mean(covered) > 0.9 - 0.008  # Three standard errors. One rank lower would give 0.875.
    assert method == "isotonic" or np.mean(covered) < 0.92


def test_too_few_labels_give_sets_of_every_option_and_say_how_many_are_needed():
    probs, answers = np.tile([0.7, 0.3, 0.0], (9, 1)), np.zeros(9, int)
    sets = fit_answer_sets(probs[:8], answers[:8], 0.9)
    assert sets.needed == 9
    assert sets.contain(probs[0], np.array([True, True, False])).tolist() == [True, True, False]
    assert fit_answer_sets(probs, answers, 0.9).min_probability == 0.7


@pytest.mark.slow
@pytest.mark.parametrize("method", ["temperature", "isotonic"])
def test_thresholds_exceed_their_error_no_more_often_than_their_level_allows(method):
    rng, trials = np.random.default_rng(2), 300
    future, _, truth = world(rng, 20_000, ragged=True)
    errors, shares = [], []
    for _ in range(trials):
        logits, answers, _ = world(rng, 1000, ragged=True)
        fitted = fit(method, logits[:500], answers=answers[:500])
        halves = (judged(fitted, logits[half], answers[half]) for half in (slice(500), slice(500, None)))
        answered = ~fit_threshold(*halves, 0.1).abstains(fitted.confidence(future))
        shares.append(answered.mean())
        errors += [1 - truth[answered].max(axis=1).mean()] if answered.any() else []
    assert (np.array(errors) > 0.1).sum() <= binom.ppf(0.99, trials, 0.05)
    assert np.mean(shares) > 0.35  # Abstaining always would keep the promise too.


@pytest.mark.slow
def test_a_model_that_is_just_too_often_wrong_seldom_gets_a_threshold():
    rng = np.random.default_rng(3)

    def questions():
        return rng.random(400), (rng.random(400) > 0.101).astype(float)

    found = sum(fit_threshold(questions(), questions(), 0.1).confidence is not None for _ in range(1000))
    assert found <= 50


def test_59_right_answers_support_an_error_of_5_percent_and_58_do_not():
    def all_right(count):
        return np.full(count, 0.9), np.ones(count)

    assert 0.95**59 < 0.05 < 0.95**58
    assert fit_threshold(all_right(59), all_right(59), 0.05).confidence == 0
    refused = fit_threshold(all_right(58), all_right(58), 0.05)
    assert (refused.confidence, refused.needed, refused.level) == (None, 59, 0.95)
    assert refused.abstains(np.array([1.0])).all()


def test_more_labels_are_not_asked_for_where_the_surest_answers_are_often_wrong():
    half_right = np.full(200, 0.9), np.arange(200.0) % 2
    assert fit_threshold(half_right, half_right, 0.05).needed is None
