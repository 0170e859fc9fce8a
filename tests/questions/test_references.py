"""Which questions may have their options rotated."""

import pytest

from alignment_lab.questions.question import Question
from alignment_lab.questions.references import can_move


def asked(last, stem="Which?", others=("red", "green", "blue")):
    return Question("q", stem, (*others, last), 0)


@pytest.mark.parametrize(
    "option",
    [
        *("Both A and B", "both a and c.", "Neither (a) nor (b)", "A and C", "A B and C", "A, B, and C"),
        *("(b) only", "B only", "Only B", "B and C only", "Both A & C", "Options A and B", "a. and c. above"),
        *("All of the above", "None of above", "all the above", "All of the below.", "None of these"),
        *("All of these options.", "Both", "Any 2 of the above values", "All choices are false"),
        *("Use the method in (A), but hotter", "All of (a) to (c) are drawbacks", "Same as option B"),
        *("neither A nor B; both fail", "both A and B are true", "(D) Increased"),
        *("Toutes les réponses ci-dessus", "A et B", "Ninguna de las anteriores", "以上都不对"),
    ],
)
def test_an_option_that_refers_to_others_cannot_move(option):
    assert not can_move(asked(option))


@pytest.mark.parametrize(
    "option",
    [
        *("Vitamin A and D", "I and II", "I only", "A and E", "A", "C, C++", "B cells", "A cat and a dog"),
        *("98% or above", "above average", "None", "Both accurate and precise", "All the King's Men"),
        *("P(A and B) = P(A) · P(B)", "f (c) = f (d)", "Rule 404(b) permits it", "Country A and B are alike"),
        "The above argument ignores the cost",
        *("A and B are equally good athletes.", "Rocco had six baseballs and gave away two of them."),
    ],
)
def test_an_option_that_only_looks_like_it_can(option):
    assert can_move(asked(option))


def test_letters_that_name_things_can_move_unless_the_question_labels_them():
    vitamins = ("A and D", "B and C", "C and K")
    assert can_move(asked("D and E", "Which vitamins dissolve in fat?", vitamins))
    assert not can_move(asked("D only", "Which hold? (A) It rains. (B) It snows.", vitamins))
    assert can_move(asked("I only", others=tuple("123456789")))
    assert can_move(asked("(a) 5 V, (b) 2 A", others=("(a) 9 V, (b) 1 A",)))


@pytest.mark.parametrize(
    ("stem", "moves"),
    [
        ("Why is option B wrong?", False),
        ("It is due to (A) bonds (B) mass (C) heat (D) light", False),
        ("Pick one.\nA. red\nB. green\nC. blue\nD. grey", False),
        ("The gene for brown fur (B) is dominant. Which?", True),
        ("Which? Answer A, B, C or D.", True),
        ("Which? Reply with (A), (B), (C) or (D) only.", True),
    ],
)
def test_a_question_that_names_the_options_letters_cannot_move(stem, moves):
    assert can_move(asked("grey", stem)) is moves
