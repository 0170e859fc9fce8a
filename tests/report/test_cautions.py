import numpy as np
import pytest
from made_up import MadeUp, analysed, page_of, world

import alignment_lab as lab
from alignment_lab.report.results import Results

LOGITS, ANSWERS = world(200)
RIGHT = LOGITS.argmax(axis=1)
GUESSED = np.where(np.arange(200) < 56, RIGHT, (RIGHT + 1) % 4)


def table_of(path):
    table = Results(analysed(path), path, [], path).table()
    assert max(map(len, table.splitlines())) <= 80
    return " ".join(table.split())


def test_a_sound_study_with_several_seeds_gets_no_caution(tmp_path):
    MadeUp(tmp_path).base().scheme("sft-format", 2, step=12).scheme("sft-format", 3, seed=1, step=12)
    table = table_of(tmp_path)
    assert f"sft-format 12 {np.mean(RIGHT == ANSWERS):.3f}" in table
    assert "sd, 2 seeds 0.000" in table
    assert "!" not in table


@pytest.mark.parametrize(
    ("base", "schemes", "said"),
    [
        ({}, [{"mass": 0.08}], "sft-format: letter mass has collapsed to 0.08"),
        ({"answers": GUESSED}, [], "base model is at chance here"),
        ({"answers": RIGHT, "task": "word_picking"}, [], "base model is at ceiling here"),
        ({"answers": GUESSED}, [{}], "not evidence: the base model is at chance level"),
        ({}, [{"step": 9}, {"step": 4}], "not evidence: the schemes stopped at unequal steps"),
        ({}, [{"sharpness": -1}], "sft-format is at chance here"),
        ({"task": "general_knowledge"}, [], "general_knowledge (model-written)"),
    ],
)
def test_what_a_reader_must_know_of_a_study_is_said_beside_the_table(base, schemes, said, tmp_path):
    made = MadeUp(tmp_path).base(base)
    for name, options in zip(("sft-format", "dpo-format"), schemes, strict=False):
        made.scheme(name, **{"sharpness": 2} | options)
    assert said in table_of(tmp_path)


@pytest.mark.parametrize("kind", ["eval", "families", "calibrate"])
@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"mass": 0.08}, "letter mass has collapsed to 0.08"),
        ({"answers": GUESSED, "shots": 5}, "is at chance here"),
        ({"shots": 5, "shortened": 7}, "7 prompts were too long and lost demonstrations"),
        ({"skipped": ["a", "b"]}, "2 questions are longer than the model's context"),
        ({"partial": "3 of 57 subjects"}, "This is not the whole task (3 of 57 subjects)."),
        ({"n_trained": 5}, "Left out because a model was trained on them: 5 questions."),
    ],
)
def test_every_kind_of_run_gives_the_same_caution_in_every_place(kind, options, said, tmp_path, monkeypatch):
    if kind == "eval":
        MadeUp(tmp_path, "eval").base(options)
    elif kind == "families":
        MadeUp(tmp_path).stage("llama", "pre-trained", options)
    else:
        MadeUp(tmp_path, "calibrate").calibrated(["none", "constant"], **options)
    table = table_of(tmp_path)
    assert table.count(said) == 1
    assert table.startswith("quiz: 200 questions,")
    assert said in " ".join(lab.compare(tmp_path).cautions)
    assert said in page_of(tmp_path, monkeypatch)


def test_questions_that_only_one_model_skipped_are_put_down_to_it(tmp_path):
    MadeUp(tmp_path).stage("llama", "pre-trained").stage("llama", "chat", {"skipped": ["a", "b"]})
    assert "llama chat: 2 questions are longer" in table_of(tmp_path)


def test_a_calibration_says_when_its_base_model_is_at_chance(tmp_path):
    MadeUp(tmp_path, "calibrate", answers=GUESSED).calibrated()
    table = table_of(tmp_path)
    assert table.count("The base model (0-shot) is near chance (0.28)") == 1
    assert "is badly calibrated" in table
