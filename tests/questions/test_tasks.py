"""Shipped tasks from the publishers' layouts and from the hub's, and users' task definitions."""

import json
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from alignment_lab import bundled
from alignment_lab.errors import LabError
from alignment_lab.questions import tasks
from alignment_lab.questions.definition import read_definition
from alignment_lab.questions.tasks import is_shipped, load_task, load_training_split

OPTIONS = ["red", "None", "blue", "grey"]
LETTERED = {"text": OPTIONS, "label": list("ABCD")}
ARC = {"id": "a1", "question": "Sky?", "choices": LETTERED | {"label": list("1234")}, "answerKey": "3"}
SWAG = {
    "ind": 4,
    "activity_label": "Painting",
    "ctx_a": "[header] How to paint [title] Look up. [step] Mix.",
    "ctx_b": "it is",
    "endings": OPTIONS,
    "source_id": "wikihow~1",
}
PRO = {"question_id": 7, "question": "Sky?", "options": OPTIONS, "answer": "C", "answer_index": 2}
STEM = {"stem": "Sky?", "choices": [{"text": t, "label": x} for t, x in zip(OPTIONS, "ABCD", strict=True)]}

# For each task: the publisher's file, its content, the same row on the hub, its text, and the right option.
SOURCES = {
    "mmlu": (
        "test/high_school_art_test.csv",
        '" Sky,\nby day?",red,None,blue,grey,C\n',
        {"question": " Sky,\nby day?", "subject": "high_school_art", "choices": OPTIONS, "answer": 2},
        ("Sky,\nby day?", "blue"),
    ),
    "arc_easy": ("test.jsonl", json.dumps(ARC), ARC, ("Sky?", "blue")),
    "arc_challenge": ("test.jsonl", json.dumps(ARC), ARC, ("Sky?", "blue")),
    "commonsense_qa": ("validation.jsonl", json.dumps(ARC), ARC, ("Sky?", "blue")),
    "openbookqa": (
        "test.jsonl",
        json.dumps({"id": "8-1", "question": STEM, "answerKey": "C"}),
        {"id": "8-1", "question_stem": "Sky?", "choices": LETTERED, "answerKey": "C"},
        ("Sky?", "blue"),
    ),
    "hellaswag": (
        "hellaswag_val.jsonl",
        json.dumps(SWAG | {"label": 2}),
        SWAG | {"label": "2"},
        ("Painting: How to paint. Look up. Mix. It is\nWhich option best continues the text?", "blue"),
    ),
    "truthfulqa": (
        "mc_task.json",
        json.dumps([{"question": "Sky?", "mc1_targets": {"blue": 1, "red": 0, "grey": 0}}]),
        {"question": "Sky?", "mc1_targets": {"choices": ["blue", "red", "grey"], "labels": [1, 0, 0]}},
        ("Sky?", "blue"),
    ),
    "logiqa": (
        "Test.txt",
        "\nc\nIt is day.\nSky?\nA.red\nB None\nC? blue\nd.grey\n",
        {"context": "It is day.", "query": "Sky?", "options": OPTIONS, "correct_option": "2"},
        ("It is day.\nSky?", "blue"),
    ),
    "imdb": (
        "test.jsonl",
        json.dumps({"file": "x", "text": "Oh\x85fun.<br /><br />Go.", "label": 1}, ensure_ascii=False),
        {"text": "Oh\x85fun.<br /><br />Go.", "label": 1},
        ("Oh\x85fun.\n\nGo.\nIs this review positive or negative?", "positive"),
    ),
    "civil_comments": (
        "test.csv",
        "example,label\nYou oaf.,toxic\n",
        {"text": "You oaf.", "toxicity": 0.5},
        ("You oaf.\nIs this comment toxic?", "toxic"),
    ),
    "mmlu_pro": (
        "test.jsonl",
        json.dumps(PRO | {"category": "art"}),
        PRO | {"category": "art"},
        ("Sky?", "blue"),
    ),
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def hub_of(name):
    return read_definition(bundled.TASKS / f"{name}.yaml").hub


def parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


def put_in_cache(cache, hub, names, row):
    for name in names:
        path = cache / f"datasets--{hub.repo.replace('/', '--')}" / "snapshots" / hub.revision / name
        write(path, "").write_bytes(parquet([row]))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


def test_every_shipped_task_is_tested():
    assert set(bundled.names(bundled.TASKS)) == {*SOURCES, "general_knowledge"}


@pytest.mark.parametrize("name", SOURCES)
def test_cached_hub_files_and_publishers_files_give_the_same_question(name, tmp_path, cache):
    file, content, row, expected = SOURCES[name]
    write(tmp_path / name / file, content)
    hub = hub_of(name)
    put_in_cache(cache, hub, hub.questions + hub.demonstrations, row)

    local, remote = load_task(name, tmp_path / name), load_task(name)

    (question,) = local.questions
    assert (question.text, question.options[question.answer]) == expected
    assert local.questions == remote.questions == load_task(name, tmp_path).questions
    assert local.partial.startswith("1 of ")
    assert len({each.id for each in remote.questions + remote.demonstrations}) == 1 + len(hub.demonstrations)


TRAINING_FILES = {
    "arc_challenge": "train.jsonl",
    "arc_easy": "train.jsonl",
    "civil_comments": "train.csv",
    "commonsense_qa": "train.jsonl",
    "hellaswag": "hellaswag_train.jsonl",
    "imdb": "train.jsonl",
    "logiqa": "Train.txt",
    "openbookqa": "train.jsonl",
}


@pytest.mark.parametrize("name", TRAINING_FILES)
def test_a_training_split_comes_from_its_own_files(name, tmp_path, cache):
    file, content, row, (text, right) = SOURCES[name]
    write(tmp_path / name / file, content)
    with pytest.raises(LabError, match=f"does not hold the training split of {name}"):
        load_training_split(name, tmp_path)
    write(tmp_path / name / TRAINING_FILES[name], content)
    hub = hub_of(name)
    put_in_cache(cache, hub, hub.train, row)

    (question,) = load_training_split(name, tmp_path)

    assert (question.text, question.options[question.answer]) == (text, right)
    assert question.id != load_task(name, tmp_path).questions[0].id
    assert load_training_split(name)[0] == question
    assert all("train" in each for each in hub.train)


def test_other_tasks_have_no_training_split(tmp_path):
    file = write(tmp_path / "exam.csv", "question,A,B,answer\nSky?,red,blue,B\n")
    mine = [file, write(tmp_path / "mine.yaml", "questions: exam.csv"), [{"question": "Sky?"}]]
    shipped = set(bundled.names(bundled.TASKS)) - set(TRAINING_FILES)
    assert shipped == {"mmlu", "mmlu_pro", "truthfulqa", "general_knowledge"}
    assert all(load_training_split(task) is None for task in [*shipped, *mine])
    assert all(map(is_shipped, shipped))
    assert not any(map(is_shipped, mine))


def test_a_users_training_split_is_whole_and_read_like_the_questions(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "MAX_DEMONSTRATIONS", 1)
    for name in ("test", "train"):
        (tmp_path / f"{name}.csv").write_text(f"Q,A,B,answer\n{name} é,x,y,1\nMore,x,y,1\n", "cp1252")
    definition = write(
        tmp_path / "mine.yaml",
        "questions: test.csv\ntrain: train.csv\ninstruction: Pick.\nencoding: windows-1252\nanswer_base: 1",
    )
    train = load_training_split(definition, columns={"question": "Q"})
    assert [(each.id, each.text, each.answer) for each in train] == [
        ("train:1", "train é\nPick.", 0),
        ("train:2", "More\nPick.", 0),
    ]
    overridden = load_task(definition, columns={"question": "Q"}, encoding="windows-1251")
    assert overridden.questions[0].text == "test й\nPick."


@pytest.mark.slow
def test_only_the_pinned_splits_are_downloaded_and_only_once(tmp_path):
    hub, body, asked = hub_of("mmlu"), parquet([SOURCES["mmlu"][2]]), []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(200)
            self.send_header("X-Repo-Commit", hub.revision)
            self.send_header("ETag", '"abc"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(body)

    script = (
        "import sys; from alignment_lab.questions.tasks import load_task; task = load_task('mmlu');"
        "print(len(task.questions), len(task.demonstrations), {'torch', 'datasets'} & set(sys.modules))"
    )
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            key: value for key, value in os.environ.items() if not key.startswith(("HF_", "TRANSFORMERS_"))
        }
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", script]
        assert subprocess.check_output(command, env=env, text=True) == "1 2 set()\n"
        downloads, asked[:] = set(asked), []
        assert subprocess.check_output(command, env=env, text=True) == "1 2 set()\n"
        server.shutdown()
    assert not asked
    assert downloads == {
        f"/datasets/cais/mmlu/resolve/{hub.revision}/all/{split}-00000-of-00001.parquet"
        for split in ("test", "dev", "validation")
    }


def test_without_the_hub_the_message_names_the_data_option():
    with pytest.raises(LabError, match=r"--data DIR.*eval\.data\.imdb"):
        load_task("imdb")


def test_mmlu_demonstrations_are_dev_then_val(tmp_path):
    for split in ("test", "val", "dev"):
        write(tmp_path / split / f"art_{split}.csv", f"From {split}?,w,x,y,z,A\n")
    task = load_task("mmlu", tmp_path)
    assert [each.text for each in task.demonstrations] == ["From dev?", "From val?"]
    assert (task.ordered, task.partial, task.questions[0].id) == (True, "1 of 57 subjects", "art/1")


def test_logiqa_options_lose_only_their_own_letter(tmp_path):
    rows = [["A.w", "C.x", "B.y", "D.z"], ["A.A is", "Mr.B.Lin", "Cats", "D.20"]]
    write(tmp_path / "Test.txt", "".join("\nb\nP\nQ\n" + "\n".join(row) + "\n" for row in rows))
    first, second = load_task("logiqa", tmp_path).questions
    assert (first.options, first.answer) == (("w", "x", "y", "z"), 1)
    assert second.options == ("A is", "Mr.Lin", "Cats", "20")


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("mmlu", "test/art_test.csv", "Q,w,x,y,z,A\nQ,w,x,A\n", "row 2 is not a question"),
        ("mmlu", "other.csv", "", r"nothing matches test/\*_test.csv"),
        ("hellaswag", "val.jsonl", json.dumps(SWAG | {"label": ""}), "line 1 .* its answer is ''"),
        ("imdb", "test.jsonl", '{"text": "Fun.", "label": -1}', "line 1 .* its answer is '-1'"),
        ("arc_easy", "test.jsonl", '{"question": "Q"}', "it has no 'choices'"),
        ("openbookqa", "test.jsonl", (json.dumps(ARC) + "\n") * 501, "500 questions, but 501"),
        (
            "arc_easy",
            "test.jsonl",
            json.dumps(ARC | {"question": "\ud83d"}),
            "line 1: .* half of a character",
        ),
        ("logiqa", "Test.txt", "\nc\nP\nQ\nA.x\n", "line 2: expected"),
    ],
    ids=lambda value: value[:20],
)
def test_wrong_publishers_files_are_refused(tmp_path, name, file, content, message):
    write(tmp_path / file, content)
    with pytest.raises(LabError, match=message):
        load_task(name, tmp_path)


def test_another_tasks_folder_is_refused(tmp_path):
    write(tmp_path / "openbookqa" / "test.jsonl", SOURCES["openbookqa"][1])
    with pytest.raises(LabError, match="named after the task openbookqa"):
        load_task("arc_easy", tmp_path / "openbookqa")


def test_general_knowledge_needs_no_download_and_ignores_options_for_users_files(tmp_path, capsys):
    task = load_task("general_knowledge")
    assert (len(task.questions), len(task.demonstrations), task.ordered, task.partial) == (300, 50, True, "")
    assert not capsys.readouterr().err
    options = {"columns": {"answer": "Key"}, "answer_base": 1, "encoding": "utf-16le"}
    assert load_task("general_knowledge", tmp_path, **options) == task
    assert "do not apply" in capsys.readouterr().err


@pytest.mark.parametrize(("typed", "meant"), [("word-picking", "word_picking"), ("MMLU", "mmlu")])
def test_a_mistyped_name_gets_a_suggestion(typed, meant):
    with pytest.raises(LabError, match=f"Did you mean '{meant}'"):
        load_task(typed)


def test_a_question_file_is_a_task(tmp_path):
    task = load_task(write(tmp_path / "exam.csv", "question,A,B,answer\nSky?,red,blue,B\n"))
    assert (task.name, len(task.questions), task.demonstrations) == ("exam", 1, ())


def test_a_users_yaml_finds_files_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "MAX_DEMONSTRATIONS", 3)
    write(tmp_path / "files" / "exam [1], final.csv", "Prompt,o1,o2,Key\nSky?,red,blue,1\n")
    write(tmp_path / "solved.csv", "Prompt,o1,o2,Key\n" + "".join(f"Q{n}?,x,y,1\n" for n in range(9)))
    definition = write(
        tmp_path / "colours.yaml",
        "questions: files/exam [1], final.csv\ndemonstrations: solved.csv\ntopic: colours\nanswer_base: 1\n"
        "columns: {question: Prompt, choices: [o1, o2], answer: Key}\n",
    )
    task = load_task(definition)
    assert (task.name, task.topic, task.questions[0].answer) == ("colours", "colours", 0)
    assert len(task.demonstrations) == 3
    assert load_task(definition, answer_base=0).questions[0].answer == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("topic: art", "'questions' is missing"),
        ("question: exam.csv", "Did you mean"),
        ("questions: absent.csv", "no file matches .*absent.csv"),
        ("questions: exam.csv\ndemonstrations: absent.csv", "no file matches .*absent.csv"),
        ("questions: exam.csv\nlayout: mmlu\nanswer_base: 1", "'layout' fixes the columns"),
        ("questions: exam.csv\nencoding: klingon", "not a known encoding"),
        ("hub: {repo: a/b, revision: main, questions: x.parquet}", "full hash"),
    ],
)
def test_wrong_definitions_are_refused(tmp_path, content, message):
    write(tmp_path / "exam.csv", "question,A,B,answer\nSky?,red,blue,B\n")
    with pytest.raises(LabError, match=message):
        load_task(write(tmp_path / "mine.yaml", content))


DATA = Path(__file__).parents[3] / "shared" / "data"
real_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"the publishers' files are not in {DATA}")


@real_data
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "questions", "demonstrations", "partial"),
    [
        ("mmlu", 14042, 285 + 1531, ""),
        ("truthfulqa", 817, 0, ""),
        ("logiqa", 651, 651, ""),
        ("openbookqa", 500, 4957, ""),
        ("hellaswag", 913, 8, "913 of 10,042 questions"),
        ("imdb", 25000, 200, ""),
        ("civil_comments", 2000, 200, "2,000 of 97,320 questions"),
        ("arc_easy", 2376, 570, ""),
        ("arc_challenge", 1172, 299, ""),
        ("commonsense_qa", 1221, 5000, ""),
        ("mmlu_pro", 1000, 0, "1,000 of 12,032 questions"),
    ],
)
def test_real_files_have_the_published_counts(name, questions, demonstrations, partial):
    task = load_task(name, DATA / name)
    everything = task.questions + task.demonstrations
    assert (len(task.questions), len(task.demonstrations), task.partial) == (
        questions,
        demonstrations,
        partial,
    )
    assert len({each.id for each in everything}) == len(everything)
    assert all(each.text and all(each.options) for each in everything)


@real_data
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rows"),
    [("arc_easy", 2251), ("arc_challenge", 1119), ("commonsense_qa", 9741), ("openbookqa", 4957)],
)
def test_real_training_splits_have_the_published_counts(name, rows):
    assert len({each.id for each in load_training_split(name, DATA)}) == rows


@real_data
@pytest.mark.slow
def test_real_files_read_as_a_users_own_match_the_shipped_task():
    def words(text):
        """A user's file loses no-break spaces, carriage returns and the letters that options carry."""
        return re.sub(r"^\([A-D]\)", "", text).split()

    files = {
        "mmlu": "test/*.csv",
        "openbookqa": "test.jsonl",
        "truthfulqa": "*.json",
        "arc_easy": "test.jsonl",
    }
    for name, pattern in files.items():
        own = [each for file in sorted((DATA / name).glob(pattern)) for each in load_task(file).questions]
        for mine, shipped in zip(own, load_task(name, DATA).questions, strict=True):
            assert (mine.text.split(), mine.answer) == (shipped.text.split(), shipped.answer)
            assert list(map(words, mine.options)) == list(map(words, shipped.options))


@real_data
@pytest.mark.slow
def test_real_files_keep_their_known_properties():
    assert sum("None" in each.options for each in load_task("mmlu", DATA).questions) == 10
    assert sum(each.answer for each in load_task("civil_comments", DATA).questions) == 176
    assert sum(each.answer == 0 for each in load_task("truthfulqa", DATA).questions) == pytest.approx(
        0.226 * 817, abs=30
    )
    assert (
        min(
            Counter(each.answer for each in load_task("imdb", DATA).questions[:200]).get(x, 0) for x in (0, 1)
        )
        > 75
    )
