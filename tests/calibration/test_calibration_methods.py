import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, rel_entr, softmax

from alignment_lab.calibration import METHODS, Isotonic, Kde, Temperature, fit
from alignment_lab.calibration.methods import Fit, temperature_of
from alignment_lab.calibration.orders import orders, prefixes
from alignment_lab.errors import LabError


def calibrated_logits(n=20_000):
    """Logits, some rows with fewer options, and answers drawn from exactly their distribution."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (n, 4))
    logits[::3, 3] = -np.inf
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def two_options(*confidences):
    return np.log([[value, 1 - value] for value in confidences])


@pytest.mark.parametrize("planted", [0.3, 1.0, 4.0, 25.0])
def test_each_fitted_temperature_recovers_a_planted_one(planted):
    base, answers = calibrated_logits()
    aligned = planted * base - 7.0
    assert fit("temperature", aligned, answers=answers).temperature == pytest.approx(planted, rel=0.03)
    for method in ("base-kl", "daca"):
        assert fit(method, aligned, base_logits=base).temperature == pytest.approx(planted, rel=1e-6)


def test_kde_undoes_most_of_a_planted_temperature():
    base, answers = calibrated_logits(4000)
    truth = softmax(base, axis=1).max(axis=1)
    repaired = fit("kde", 2 * base, answers=answers).confidence(2 * base)
    assert (
        np.abs(repaired - truth).mean() < 0.4 * np.abs(softmax(2 * base, axis=1).max(axis=1) - truth).mean()
    )


def test_the_fits_agree_with_scipy_on_the_losses_as_the_paper_writes_them():
    rng = np.random.default_rng(1)
    base = rng.normal(size=(50, 4))
    aligned, answers = (
        3 * base + rng.normal(size=base.shape),
        (base + rng.gumbel(size=base.shape)).argmax(axis=1),
    )
    agree = base.argmax(axis=1) == aligned.argmax(axis=1)
    losses = {
        "temperature": lambda t: -log_softmax(aligned / t, axis=1)[range(50), answers].sum(),
        "base-kl": lambda t: rel_entr(softmax(base, axis=1), softmax(aligned / t, axis=1)).sum(),
        "daca": lambda t: rel_entr(softmax(base, axis=1), softmax(aligned / t, axis=1))[agree].sum(),
    }
    found = {method: fit(method, aligned, answers=answers, base_logits=base).temperature for method in losses}
    assert found == pytest.approx(
        {m: minimize_scalar(loss, bounds=(0.5, 50)).x for m, loss in losses.items()}, rel=1e-4
    )
    assert found["daca"] < found["base-kl"]


def test_kde_worked_by_hand():
    # Right at 0.9 and 0.7, wrong at 0.6. From 0.8 they lie 1, 1 and 2 bandwidths away.
    kde = fit("kde", two_options(0.9, 0.7, 0.6), answers=[0, 0, 1])
    near, far = math.exp(-0.5), math.exp(-2)
    assert kde.confidence(two_options(0.8)) == pytest.approx([2 * near / (2 * near + far)])


@pytest.mark.parametrize(("answer", "confidence", "word"), [(0, 1.0, "right"), (1, 0.0, "wrong")])
def test_kde_on_examples_that_are_all_right_or_all_wrong(answer, confidence, word):
    kde = fit("kde", two_options(0.9, 0.7), answers=[answer] * 2)
    assert kde.confidence(two_options(0.5, 0.99)).tolist() == [confidence] * 2
    assert f"every example was {word}" in kde.caution


def test_kde_far_from_every_example_follows_the_nearest():
    assert Kde(right=[0.9], wrong=[1.0], bandwidth=0.001).confidence(two_options(0.5)).tolist() == [1.0]


def test_a_fit_says_when_it_hits_a_bound_or_has_nothing_to_go_on():
    sure = two_options(0.9, 0.999999)
    assert fit("temperature", sure, answers=[0, 0]) == Temperature(
        temperature=0.05, caution="T hit its lower bound of 0.05"
    )
    assert fit("temperature", sure, answers=[1, 1]) == Temperature(
        temperature=100, caution="T hit its upper bound of 100"
    )
    assert "agree on no example" in fit("daca", sure, base_logits=-sure).caution
    assert "all options alike" in fit("base-kl", np.zeros((2, 2)), base_logits=sure).caution


def test_none_only_renormalises_and_constant_is_two_and_a_half():
    assert fit("none").confidence(np.log([[0.06, 0.02]])) == pytest.approx([0.75])
    assert fit("constant").probs([[2.5 * math.log(3), 0.0]]).tolist() == [pytest.approx([0.75, 0.25])]


@given(st.integers(0, 999), st.integers(2, 26), st.floats(0.05, 100))
def test_a_temperature_never_changes_a_prediction(seed, options, temperature):
    logits = np.random.default_rng(seed).normal(0, 5, (200, options)).round(1)  # rounded, to have ties
    scaled = Temperature(temperature=temperature).probs(logits)
    assert (scaled.argmax(axis=1) == logits.argmax(axis=1)).all()
    assert scaled.sum(axis=1) == pytest.approx(1)


def test_five_examples_give_120_orders_and_325_distinct_predictions():
    whole = orders(5, most=120, seed=0)
    assert len(set(whole)) == 120
    assert np.bincount([len(head) for head in prefixes(whole)]).tolist() == [0, 5, 20, 60, 120, 120]


def test_the_orders_of_more_examples_are_a_seeded_sample():
    sampled = orders(8, most=50, seed=1)
    assert sampled == orders(8, most=50, seed=1) != orders(8, most=50, seed=2)
    assert len(set(sampled)) == 50
    assert all(sorted(order) == list(range(8)) for order in sampled)


@pytest.mark.parametrize(
    ("method", "given", "message"),
    [
        ("base_kl", {}, "Did you mean 'base-kl'"),
        ("kde", {}, "logits and answers. Pass both"),
        ("daca", {"base_logits": [[0, 0, 0]]}, "differ in their questions or options"),
        ("temperature", {"answers": [2]}, "Number answers from 0"),
    ],
)
def test_bad_input_is_refused(method, given, message):
    with pytest.raises(LabError, match=message):
        fit(method, [[1, 0, -np.inf]], **given)


def test_the_methods_need_no_torch():
    code = "import sys, alignment_lab.calibration; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", METHODS)
def test_every_fit_comes_back_from_json_and_applies_as_it_did(name):
    logits, answers = calibrated_logits(200)
    fitted = METHODS[name].fit(3 * logits, answers=answers, base_logits=logits)
    loaded = TypeAdapter(Fit).validate_json(fitted.model_dump_json())
    assert loaded == fitted
    calibrated, temperature = loaded.apply(logits), temperature_of(loaded)
    assert calibrated.confidence == pytest.approx(fitted.confidence(logits))
    if temperature is None:
        assert calibrated.logprobs is None
    else:
        assert calibrated.logprobs == pytest.approx(log_softmax(logits / temperature, axis=1))


def test_the_fits_in_released_calibrators_still_load():
    paths = (Path(__file__).parents[1] / "stored/format-1").rglob("calibrators/*.json")
    stored = [json.loads(path.read_text()) for path in paths]
    assert {each["method"] for each in stored} == {name for name in METHODS if METHODS[name].default}
    for each in stored:
        fits = TypeAdapter(dict[str, Fit]).validate_python(each["fits"])
        assert {name: fitted.model_dump() for name, fitted in fits.items()} == each["fits"]


def test_isotonic_pools_the_examples_that_are_out_of_order():
    fitted = fit(
        "isotonic", two_options(0.6, 0.7, 0.8, 0.9), answers=[1, 0, 1, 0]
    )  # wrong, right, wrong, right
    asked = two_options(0.55, 0.65, 0.75, 0.85, 0.99)
    assert fitted.confidence(asked) == pytest.approx([0, 0.25, 0.5, 0.75, 1])
    assert fitted.caution is None


def test_isotonic_on_one_example_is_constant_and_says_so():
    fitted = fit("isotonic", two_options(0.7), answers=[0])
    assert fitted.confidence(two_options(0.5, 0.9)).tolist() == [1, 1]
    assert "every example was right" in fitted.caution


@pytest.mark.parametrize(
    ("thresholds", "accuracies"), [([], []), ([0.5], [0, 1]), ([0.9, 0.5], [0, 1]), ([0.5], [2])]
)
def test_a_damaged_isotonic_curve_is_refused(thresholds, accuracies):
    with pytest.raises(ValueError, match=r"Fit it again|less than or equal to 1"):
        Isotonic(thresholds=thresholds, accuracies=accuracies)
