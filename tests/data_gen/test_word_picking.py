import json
import re
from collections import Counter
from difflib import SequenceMatcher
from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parts import training_groups

import alignment_lab as lab
from alignment_lab.config.recipe import PAPER_SCHEMES
from alignment_lab.config.training import DataConfig
from alignment_lab.data_gen.examples import TrainingOrder
from alignment_lab.data_gen.word_picking import split_words, word_picking_task


def test_there_are_over_2000_plain_words_and_train_and_test_share_none():
    words = split_words()
    assert len({*words["train"], *words["test"]}) == len(words["train"]) + len(words["test"]) >= 2000
    assert all(re.fullmatch("[a-z]+", word) for word in words["train"] + words["test"])


@pytest.mark.parametrize("distractors", ["random", "lookalike"])
def test_no_tested_word_is_trained_on_or_demonstrated_under_any_seed(distractors):
    data = DataConfig(distractors=distractors)
    task = word_picking_task(data, seed=0)
    seen = [
        example.question for seed in range(3) for group in training_groups(data, seed) for example in group
    ]
    tested = {option for question in task.questions for option in question.options}
    assert tested.isdisjoint(
        option for question in [*seen, *task.demonstrations] for option in question.options
    )
    assert Counter(question.answer for question in task.questions) == dict.fromkeys(range(4), 125)
    assert len({re.sub('".*"', "", question.text) for question in task.questions}) == 8


@settings(max_examples=20)
@given(st.integers(2, 26), st.sampled_from(["random", "lookalike"]), st.integers(0, 999))
def test_in_a_group_every_letter_is_right_once_and_rejected_once(options, distractors, seed):
    for group in training_groups(DataConfig(questions=3, options=options, distractors=distractors), seed):
        questions = [example.question for example in group]
        assert sorted(q.answer for q in questions) == sorted(e.wrong for e in group) == list(range(options))
        assert all(len(set(q.options)) == options and f'"{q.options[q.answer]}"' in q.text for q in questions)
        assert all(example.wrong != example.question.answer for example in group)
        assert len({example.question.options[example.wrong] for example in group}) == 1


def test_rotations_stay_in_one_batch_through_several_epochs():
    listed = [example for group in training_groups(DataConfig(questions=5), 0) for example in group]
    examples = [listed[index] for index in TrainingOrder(groups=5, group_size=4, seed=0, stop=64)]
    batches = [examples[start : start + 8] for start in range(0, 64, 8)]
    assert all(set(Counter(e.question.text for e in batch).values()) <= {4, 8} for batch in batches)
    assert examples[:20] != examples[20:40]
    assert set(examples[:20]) == set(examples[20:40])


def test_lookalikes_are_far_more_alike_than_random_words():
    def likeness(distractors):
        questions = word_picking_task(DataConfig(distractors=distractors, test_questions=100), 0).questions
        pairs = [(q.options[q.answer], other) for q in questions for other in q.options]
        return mean(SequenceMatcher(None, right, other).ratio() for right, other in pairs if right != other)

    assert likeness("lookalike") > 0.5 > 0.25 > likeness("random")


def test_a_word_that_is_spelt_out_is_still_the_right_option():
    for question in word_picking_task(DataConfig(spell_out=True, test_questions=20), 0).questions:
        assert question.text.split('"')[1].split("-") == list(question.options[question.answer])


def test_the_seed_alone_decides_the_data(tmp_path):
    def written(folder, seed):
        paths = lab.generate_data("quickstart", [f"seeds={seed}", "data.questions=4"], out=tmp_path / folder)
        return [path.read_bytes() for path in paths]

    assert written("a", 1) == written("b", 1) != written("c", 2)


def test_all_schemes_share_their_prompts_and_sft_rows_name_their_spans(tmp_path):
    paths = lab.generate_data("quickstart", ["data.questions=3"], out=tmp_path)
    rows = {path.stem: [json.loads(line) for line in path.read_text().splitlines()] for path in paths}
    assert list(rows) == PAPER_SCHEMES
    assert len({tuple(row["prompt"] for row in each) for each in rows.values()}) == 1
    for index, pair in enumerate(rows["dpo-choice"]):
        letter = pair["chosen"][2]
        for name, expected in [
            ("sft-format", [" ("]),
            ("sft-choice", [letter]),
            ("sft-mixed", [" (", letter]),
        ]:
            row = rows[name][index]
            assert [
                row["completion"][span["start"] : span["end"]] for span in row["trained_spans"]
            ] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_users_word_list_may_come_from_windows_and_a_bad_line_is_named(encoding, tmp_path):
    words = split_words()
    path = tmp_path / "words.txt"
    path.write_bytes(("\ufeff" + " \r\n\r\n".join(words["test"] + words["train"]).upper()).encode(encoding))
    assert split_words(path) == words
    path.write_text("apple\npear,plum\n")
    with pytest.raises(lab.LabError, match="line 2: 'pear,plum' is not one word"):
        split_words(path)


def test_a_word_list_in_a_legacy_encoding_is_refused_with_its_line(tmp_path):
    path = tmp_path / "words.txt"
    path.write_bytes("apple\npear\ncafé\n".encode("windows-1252"))
    with pytest.raises(lab.LabError, match="line 3 is not UTF-8"):
        split_words(path)


@pytest.mark.parametrize("style", ["plain", "chat"])
def test_data_replaces_its_own_files_but_no_others(style, tmp_path):
    for questions in (1, 2):
        paths = lab.generate_data(
            "quickstart", [f"data.questions={questions}", f"style={style}"], out=tmp_path
        )
    assert len(paths[0].read_text().splitlines()) == 8
    mine = '{"prompt": "Hello", "chosen": "Hi", "rejected": "Go away"}\n'
    paths[-1].write_text(mine)
    with pytest.raises(lab.LabError, match=r"dpo-mixed\.jsonl exists, and alignment-lab did not write it"):
        lab.generate_data("quickstart", ["data.questions=3"], out=tmp_path)
    assert paths[-1].read_text() == mine
    assert len(paths[0].read_text().splitlines()) == 8
