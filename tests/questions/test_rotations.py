"""Encoding the rotations of an eval set."""

from dataclasses import replace
from functools import partial

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.questions.encoded import encode_eval_set
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.question import Question, Task
from alignment_lab.questions.rotations import rotations_of

SHOWN = tuple(Question(f"shown {at}", f"Example {at}?", ("yes", "no"), at) for at in range(2))
QUESTIONS = (
    Question("short", "Star?", ("Sun", "Mars", "Io"), 2),
    Question("long", "Moon? " * 5, ("Io", "Sun"), 0),
)
EVAL_SET = EvalSet(Task("sky", QUESTIONS), PromptConfig(shots=2), {"": SHOWN})


def test_a_rotation_keeps_the_right_answer_and_all_that_comes_before_the_options(byte_level):
    encode = partial(encode_eval_set, tokenizer=byte_level, max_length=500)
    plain = encode(EVAL_SET)
    items = rotations_of(plain, encode).encoded.items
    assert [item.question.options for item in items] == [
        ("Io", "Sun", "Mars"),
        ("Mars", "Io", "Sun"),
        ("Sun", "Io"),
    ]
    assert {item.question.options[item.question.answer] for item in items} == {"Io"}
    assert items[0].prompt.rpartition("(A)")[0] == plain.items[0].prompt.rpartition("(A)")[0]


def test_a_question_is_left_as_it_is_if_a_rotation_would_lose_a_demonstration(byte_level):
    encode = partial(encode_eval_set, tokenizer=byte_level)
    plain = encode(EVAL_SET, max_length=500)
    longest = len(plain.items[1].ids)
    assert len(plain.items[0].ids) + 2 < longest
    rotations = rotations_of(plain, partial(encode, max_length=longest))
    assert ([item.shots for item in rotations.encoded.items], rotations.n_too_long) == ([2, 2], 1)


def test_a_rotation_never_regains_a_demonstration_that_its_question_lost(byte_level):
    encode = partial(encode_eval_set, tokenizer=byte_level, max_length=500)
    plain = encode(EVAL_SET)
    shortened = replace(plain, items=(replace(plain.items[1], shots=1),))
    (item,) = rotations_of(shortened, encode).encoded.items
    assert ("Example 0" in item.prompt, "Example 1" in item.prompt) == (True, False)


def test_rotating_a_question_without_an_answer_invents_none():
    assert Question("1", "Which?", ("a", "b", "c"), -1).rotated(1) == Question(
        "1", "Which?", ("c", "a", "b"), -1
    )
