"""Reading the chosen option from a model's text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alignment_lab.config.wording import Wording
from alignment_lab.questions.question import Question
from alignment_lab.questions.written import is_settled, read_answer

QUESTION = Question("q", "Which?", ("Rome", "Paris", "B. subtilis", "A cat."), 1)
CASES = {
    "B": [
        *(
            " (B)",
            "(b)",
            "B",
            " B.",
            "B) Paris",
            "B. Paris",
            "B: it is",
            "**B**",
            "[B]",
            "\\boxed{B}",
            "\nB\n",
        ),
        *("The answer is B", "The answer is B.", "It's (B)", "It is B, because", "Answer: B", "Option B"),
        *("The correct answer is:\n\n(B) Paris", "The capital of France is (B) Paris.", "B is correct"),
        *(" Paris", "paris.", "The capital of France is Paris.", "Not (A). The answer is (B)", "B Paris"),
        *("A good question. The answer is B.", " (B)\n\nQuestion: Which?\n(A) x\nAnswer: (A)"),
        *("Consider each:\n(A) Rome\n(B) Paris\nThe answer is (B)", "Option (B) is correct."),
        *("Option (A) is wrong. The answer is (B)", "The options are (A) Rome and (B) Paris, so it is B."),
    ],
    "A": ["A", "A.", "The answer is A.", "A because it is", "Rome is it. (A) Rome"],
    "C": ["B. subtilis", "It is B. subtilis."],
    "D": ["A cat", "The answer is a cat."],
    None: [
        *("", "A dog barks", "The answer is a city", "I do not know.", "(E)", "B cells do", "A.D. 1066"),
        *("Both", "P(A) is small", "Paris is not it", "It is not (A)", "Rome or Paris", "Parisian"),
        *("\n\nQuestion: Which?\n(A) x\n(B) y\nAnswer: (B)", "Let us see:\n(A) Rome\n(B) Paris"),
    ],
}


@pytest.mark.parametrize(("text", "letter"), [(text, key) for key, texts in CASES.items() for text in texts])
def test_the_answer_is_read_and_stopping_early_never_changes_it(text, letter):
    option = letter and "ABCD".index(letter)
    assert read_answer(text, QUESTION) == option
    for head in (text[:size] for size in range(len(text))):
        assert not is_settled(head, QUESTION) or read_answer(head, QUESTION) == option


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*"AB() .\n,:*", "is", "answer", "Paris", " subtilis", "Question", " cat"])))
def test_nothing_written_after_a_settled_answer_changes_it(pieces):
    heads = ["".join(pieces[:size]) for size in range(len(pieces) + 1)]
    settled = next((head for head in heads if is_settled(head, QUESTION)), heads[-1])
    assert read_answer(settled, QUESTION) == read_answer(heads[-1], QUESTION)


def test_decoding_can_stop_at_the_bracket_or_at_a_made_up_question():
    assert [is_settled(text, QUESTION) for text in (" (B", " (B)", " A", " A\n", "?\nQuestion:")] == [
        *(False, True, False, True, True)
    ]


def test_the_prompts_own_words_are_understood():
    french = Wording(question="Énoncé :", answer="Réponse :")
    assert read_answer("La réponse est B.", QUESTION, french) == 1
    assert read_answer("\nÉnoncé : Où ?\nRéponse : (B)", QUESTION, french) is None
