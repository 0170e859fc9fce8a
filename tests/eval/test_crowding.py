"""Noticing that predictions crowd onto some letters."""

import numpy as np
import pytest

from alignment_lab.eval.crowding import Crowding, crowding


def test_the_favoured_letters_are_named_with_both_shares():
    answers = np.arange(200) % 4
    assert crowding(np.zeros(40, dtype=int), answers[:40]) == Crowding("A", 1.0, 0.25)
    assert crowding(1 + np.arange(200) // 100, answers) == Crowding("BC", 1.0, 0.5)


def test_it_is_no_crowding_if_the_answers_crowd_too_or_the_excess_is_small():
    skewed = np.repeat([0, 1], [900, 100])
    assert crowding(np.zeros(1000, dtype=int), skewed) is None
    assert crowding(skewed, skewed) is None


@pytest.mark.parametrize("n", [4, 12, 40, 100])
@pytest.mark.parametrize("options", [2, 4, 10])
def test_a_model_without_favourites_is_rarely_accused(n, options):
    guesses = np.random.default_rng(0).integers(options, size=(500, 2, n))
    assert np.mean([bool(crowding(*each)) for each in guesses]) <= 0.015
