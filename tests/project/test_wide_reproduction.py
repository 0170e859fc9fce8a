import json
import re
from pathlib import Path

import pytest
import run_wide
import short_mmlu
from collect import collect
from made_up import MadeUp
from parts import REAL_DATA, ROOT, needs_real_data

import alignment_lab as lab
from alignment_lab.questions.overlap import without
from alignment_lab.questions.tasks import load_task, read_questions


@needs_real_data
@pytest.mark.slow
def test_the_short_questions_are_as_the_design_says(tmp_path):
    short_mmlu.write_task(REAL_DATA / "mmlu", tmp_path)
    task, labelled = load_task(tmp_path / "mmlu.yaml"), read_questions(tmp_path / "labelled.jsonl")
    original = {each.id: each for each in load_task("mmlu", REAL_DATA / "mmlu").questions}
    assert all(each == original[each.id] for each in task.questions)
    assert max(len(each.text + "".join(each.options)) for each in (*task.questions, *labelled)) <= 180
    assert len({each.subject for each in task.questions}) == 52
    assert (len(task.questions), len(task.demonstrations), len(labelled)) == (1000, 5 * 52, 200)
    assert len(without(labelled, [*task.questions, *task.demonstrations])) == 200
    assert len(without(task.demonstrations, task.questions)) == 5 * 52


def test_the_stored_parts_pair_on_all_the_questions_and_name_no_folder_of_their_machine():
    results = ROOT / "reproduction/wide/results"
    assert {row["n"] for row in lab.compare(results / "schemes").rows if row["task"] == "mmlu"} == {1000}
    assert not any(re.search(r'[ "]/\w', path.read_text()) for path in results.rglob("run.json"))


def test_parts_from_two_machines_join_into_one_run_and_are_not_run_again(tmp_path, monkeypatch):
    monkeypatch.setattr(run_wide, "RESULTS", tmp_path / "results")
    out = tmp_path / "results/schemes"
    first = MadeUp(tmp_path / "first").base({}, {"shots": 5}).scheme("sft-choice", 2)
    second = MadeUp(tmp_path / "second").base().scheme("sft-choice", 3, seed=1)
    for study, model in ((first, "base"), (first, "sft-choice/seed-0"), (second, "sft-choice/seed-1")):
        study.run.begin("alignment-lab study made-up", recipe={"eval": {"data": {}}})
        collect(study.path, out, model)
    assert [part.name for part in run_wide.parts() if part.is_done] == [
        "base",
        "sft-choice:0",
        "sft-choice:1",
    ]
    assert len(json.loads(Path(out, "rows/base/rows.json").read_text())["rows"]) == 2
    (row,) = (
        row for row in lab.compare(out).rows if (row["name"], row["baseline_shots"]) == ("sft-choice", 0)
    )
    assert row["seeds"] == 2
