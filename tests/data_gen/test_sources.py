import json

import pytest

from alignment_lab import bundled
from alignment_lab.config.sweeps import load_recipe
from alignment_lab.data_gen.sources import TrainingSource
from alignment_lab.errors import LabError


def source_of(*overrides):
    return TrainingSource(load_recipe("quickstart", overrides))


def trained_texts(source):
    return [group[0].question.text for group in source.groups(0)]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sums(numbers, **changes):
    return [{"question": f"{n} + 1?", "choices": ["0", f"{n + 1}"], "answer": "B"} | changes for n in numbers]


@pytest.fixture
def openbookqa(tmp_path):
    """Overrides for a folder in the publisher's layout. Its training split repeats two test questions."""
    choices = [{"label": "A", "text": "yes"}, {"label": "B", "text": "no"}]
    splits = {
        "test": [f"Test {n}?" for n in range(10)],
        "train": ["Test 3?", "TEST  4?", *(f"Train {n}?" for n in range(6))],
    }
    for split, stems in splits.items():
        rows = [
            {"id": stem, "question": {"stem": stem, "choices": choices}, "answerKey": "A"} for stem in stems
        ]
        write_lines(tmp_path / f"{split}.jsonl", rows)
    return ["data.task=openbookqa", f"eval.data.openbookqa={tmp_path}"]


def test_a_task_trains_on_its_training_split_less_the_questions_of_its_test_split(openbookqa):
    assert sorted(trained_texts(source_of(*openbookqa))) == [f"Train {n}?" for n in range(6)]
    assert len(trained_texts(source_of(*openbookqa, "data.questions=4"))) == 4


def test_split_test_trains_on_four_fifths_of_the_test_split(openbookqa):
    texts = trained_texts(source_of(*openbookqa, "data.split_test=true"))
    assert [text.split()[0] for text in set(texts)] == ["Test"] * 8


def test_a_shipped_task_without_a_training_split_is_refused_unless_the_recipe_splits_it():
    with pytest.raises(LabError, match=r"has no training split.*data\.split_test=true"):
        source_of("data.task=general_knowledge").groups(0)
    split = source_of("data.task=general_knowledge", "data.split_test=true")
    assert len(trained_texts(split)) == 240


def test_a_users_task_may_name_its_training_split_which_must_differ_from_its_test_split(tmp_path):
    write_lines(tmp_path / "test.jsonl", sums(range(5)))
    (tmp_path / "mine.yaml").write_text("questions: test.jsonl\ntrain: train.jsonl")
    write_lines(tmp_path / "train.jsonl", sums(range(3, 7)))
    assert sorted(trained_texts(source_of(f"data.task={tmp_path}/mine.yaml"))) == ["5 + 1?", "6 + 1?"]
    write_lines(tmp_path / "train.jsonl", sums(range(3)))
    with pytest.raises(LabError, match=r"every training question of .* is also a test question"):
        source_of(f"data.task={tmp_path}/mine.yaml").groups(0)


def test_a_users_file_is_split_in_the_order_that_stored_runs_trained_on(tmp_path):
    path = write_lines(tmp_path / "sums.jsonl", sums(range(10)))
    released_order = [4, 7, 3, 1, 5, 0, 6, 9]
    assert trained_texts(source_of(f"data.task={path}")) == [f"{n} + 1?" for n in released_order]


@pytest.mark.parametrize(
    "change", [{"answer": "A"}, {"choices": ["1", "2"]}, {"subject": "sums"}, {"question": "Which?"}]
)
def test_the_digest_of_questions_follows_their_content_and_not_the_files_name(change, tmp_path):
    def digests(name, rows):
        return source_of(f"data.task={write_lines(tmp_path / name, rows)}", "data.test_questions=0").digests()

    original = digests("a.jsonl", sums(range(5)))
    assert list(original) == ["training questions", "order of the training questions"]
    assert digests("b.jsonl", sums(range(5))) == original
    assert digests("a.jsonl", sums(range(5), **change)) != original


@pytest.mark.parametrize(
    ("key", "file", "addition", "name"),
    [
        ("data.words", "words.txt", "zyzzyva\n", "word list"),
        ("data.templates", "templates.yaml", "  - Point to {word}.\n", "wordings"),
    ],
)
def test_the_digests_of_word_picking_name_the_file_whose_content_changed(key, file, addition, name, tmp_path):
    shipped, copy = source_of().digests(), tmp_path / file
    copy.write_text((bundled.DATA_GEN / file).read_text())
    assert source_of(f"{key}={copy}").digests() == shipped
    copy.write_text(copy.read_text() + addition)
    changed = source_of(f"{key}={copy}").digests()
    assert [each for each in shipped if changed[each] != shipped[each]] == [name]
