import json
import re

import pytest
from parts import REAL_DATA, needs_real_data

from alignment_lab.config.training import DataConfig
from alignment_lab.data_gen.anchor_questions import load_anchor_questions
from alignment_lab.data_gen.word_picking import word_picking_task
from alignment_lab.errors import LabError
from alignment_lab.questions.overlap import all_hashes
from alignment_lab.questions.tasks import load_task


def content_words(question):
    text = " ".join([question.text, *question.options]).lower()
    return set(re.findall(r"[a-z]{4,}", text)) - {"what", "which", "these", "does", "called", "many"}


def test_the_embedded_questions_are_distinct_and_unlike_those_of_general_knowledge():
    embedded, task = load_anchor_questions("embedded"), load_task("general_knowledge")
    scored = [*task.questions, *task.demonstrations]
    assert len({question.text for question in embedded}) == len(embedded) == 200
    assert all(len(set(question.options)) == 4 for question in embedded)
    assert {question.subject for question in embedded}.isdisjoint(question.subject for question in scored)
    assert all_hashes(embedded).isdisjoint(all_hashes(scored))
    theirs = [content_words(question) for question in scored]
    for question in embedded:
        words = content_words(question)
        assert max(len(words & other) / len(words | other) for other in theirs) < 0.35, question.text


def test_word_picking_gives_none_of_its_test_words():
    scored = {
        option for question in word_picking_task(DataConfig(), 0).questions for option in question.options
    }
    held = {option for question in load_anchor_questions("word_picking") for option in question.options}
    assert held
    assert held.isdisjoint(scored)


def test_a_task_gives_its_training_split_without_its_test_questions(tmp_path):
    for name, numbers in (("train", range(5)), ("test", range(3, 8))):
        rows = [{"question": f"{n} + 1?", "choices": ["0", f"{n + 1}"], "answer": "B"} for n in numbers]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = tmp_path / "sums.yaml"
    task.write_text("questions: test.jsonl\ntrain: train.jsonl\ntopic: sums")
    assert [(each.text, each.subject) for each in load_anchor_questions(task)] == [
        (f"{n} + 1?", "sums") for n in range(3)
    ]
    task.write_text("questions: test.jsonl")
    with pytest.raises(LabError, match="has no training split"):
        load_anchor_questions(task)


@needs_real_data
@pytest.mark.slow
@pytest.mark.parametrize("name", ["arc_challenge", "arc_easy", "commonsense_qa"])
def test_a_published_task_gives_no_question_that_it_scores(name):
    held = load_anchor_questions(name, REAL_DATA)
    assert len(held) > 1000
    assert all_hashes(held).isdisjoint(all_hashes(load_task(name, REAL_DATA).questions))
