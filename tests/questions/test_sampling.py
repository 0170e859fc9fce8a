from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from parts import REAL_DATA, needs_real_data

from alignment_lab.config.prompt import PromptConfig, prompt_grid
from alignment_lab.config.recipe import DataConfig
from alignment_lab.data_gen.word_picking import word_picking_task
from alignment_lab.errors import LabError
from alignment_lab.questions.eval_sets import make_eval_sets
from alignment_lab.questions.overlap import all_hashes, decontaminate, without
from alignment_lab.questions.question import Question, Task
from alignment_lab.questions.sampling import demonstrations, hold_out, sample
from alignment_lab.questions.tasks import load_task


def questions(subject, count, prefix="", answer=lambda index: index % 2):
    names = [f"{prefix}{subject}{index}" for index in range(count)]
    return tuple(Question(name, name, ("x", "y"), answer(index), subject) for index, name in enumerate(names))


def lender():
    return word_picking_task(DataConfig(), 0)


UNEVEN = Task("t", questions("big", 600) + questions("mid", 300) + questions("small", 100))


def test_a_limit_keeps_the_shares_of_subjects_and_of_answers():
    chosen = sample(UNEVEN, 100, seed=0).questions
    assert Counter(question.subject for question in chosen) == {"big": 60, "mid": 30, "small": 10}
    assert {question.subject for question in sample(UNEVEN, 3, seed=0).questions} == {"big", "mid", "small"}
    by_label = Task("t", questions("", 1000, answer=lambda index: int(index >= 900)))
    assert Counter(question.answer for question in sample(by_label, 50, seed=0).questions) == {0: 45, 1: 5}


@given(st.integers(1, 1200), st.integers(1, 1200), st.integers(0, 99))
def test_a_smaller_limit_gives_a_subset_of_a_larger_one(a, b, seed):
    few, many = (sample(UNEVEN, limit, seed).questions for limit in sorted([a, b]))
    assert len(few) == min(a, b, 1000)
    assert set(few) <= set(many)


def test_the_seed_decides_the_sample():
    assert sample(UNEVEN, 20, 1) == sample(UNEVEN, 20, 1) != sample(UNEVEN, 20, 2)


def test_each_subject_sees_its_own_demonstrations_but_never_a_scored_question():
    leaked = Question("leak", "  A3 ", ("y", "z", "x"), 0, "a")
    pool = (leaked, *questions("a", 4, "d"), *questions("b", 4, "d"))
    task = Task("t", questions("a", 5) + questions("b", 5), pool, ordered=True)
    shown = {
        subject: [each.id for each in chosen] for subject, chosen in demonstrations(task, 2, 0, 0).items()
    }
    assert shown == {"a": ["da0", "da1"], "b": ["db0", "db1"]}
    with pytest.raises(LabError, match="has 4 demonstrations for a, and 5 shots"):
        demonstrations(task, 5, 0, 0)


@pytest.mark.parametrize("ordered", [True, False])
def test_draws_share_no_demonstration_while_the_supply_lasts(ordered):
    task = Task("t", questions("a", 5), questions("a", 15, "d"), ordered)
    draws = [demonstrations(task, 5, draw, 0)["a"] for draw in range(5)]
    assert len({question for draw in draws[:3] for question in draw}) == 15
    assert len(set(draws)) == 5


def test_a_task_without_demonstrations_holds_the_same_questions_out_of_every_setting():
    twice = questions("a", 30) + tuple(
        Question(f"again{q.id}", q.text, q.options, q.answer) for q in questions("a", 30)
    )
    grid = prompt_grid([0, 3], ["paren"], ["plain"], ["own"], draws=2)
    zero, first, second = make_eval_sets(Task("t", twice), grid, None, 0, lender)
    shown = {question.text for each in (first, second) for question in each.shown["a"]}
    assert zero.task.questions == first.task.questions == second.task.questions
    assert (len(shown), len(zero.task.questions)) == (6, 48)
    assert shown.isdisjoint(question.text for question in zero.task.questions)
    assert len(make_eval_sets(Task("t", twice), [PromptConfig()], None, 0, lender)[0].task.questions) == 60


def test_a_question_is_the_same_with_other_wrong_options_but_not_with_only_its_text():
    asked = Question("a", "Which is prime?", ("4", "7"), 1)
    variants = [replace(asked, options=options) for options in [("9", "7"), ("7", "4"), ("9", "11")]]
    assert without(variants, [asked]) == variants[2:]


def test_borrowed_demonstrations_come_from_word_picking_and_hold_nothing_out():
    (borrowed,) = make_eval_sets(
        UNEVEN, [PromptConfig(shots=5, demonstrations="word_picking")], None, 0, lender
    )
    assert borrowed.task.questions == UNEVEN.questions
    assert len(set(borrowed.shown["big"]) & set(lender().demonstrations)) == 5


@needs_real_data
def test_real_mmlu_gets_each_subjects_five_dev_questions_in_order():
    import csv

    shown = demonstrations(load_task("mmlu", REAL_DATA / "mmlu"), 5, 0, 0)
    assert len(shown) == 57
    for subject, chosen in shown.items():
        with (REAL_DATA / "mmlu/dev" / f"{subject}_dev.csv").open(encoding="utf-8", newline="") as file:
            assert [question.text for question in chosen] == [row[0].strip() for row in csv.reader(file)]


@given(st.integers(0, 50), st.integers(1, 60))
def test_leaving_questions_out_replaces_only_those_in_a_sample(seed, limit):
    questions = tuple(
        Question(f"q{n}", f"{n}?", ("a", "b", "c"), n % 3, f"subject {n % 7}") for n in range(90)
    )
    task = Task("quiz", questions)
    before = set(sample(task, limit, seed).questions)
    for smaller in (decontaminate(task, all_hashes(questions[seed : seed + 5])), hold_out(task, 5, seed)):
        after = set(sample(smaller, limit, seed).questions)
        assert (len(smaller.questions), len(after)) == (85, limit)
        assert after >= before & set(smaller.questions)
