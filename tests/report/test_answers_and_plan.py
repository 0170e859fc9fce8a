import csv
import json
from pathlib import Path

import pytest

import alignment_lab as lab
from alignment_lab.report.answers import COLUMNS, Answers, answers_destination
from alignment_lab.report.plan import Plan, PlannedJob

ANSWERED = dict(zip(COLUMNS, ["1", '=1+1 "<b>"\n\\é', "A", "007", 0.5, 1e-07, 1.0], strict=True))
SKIPPED = dict.fromkeys(COLUMNS) | {"id": "2", "question": "Too long"}


def test_answers_are_saved_as_json_lines_and_as_csv_with_no_formula(tmp_path):
    answers = Answers([ANSWERED, SKIPPED])
    answers.save(tmp_path / "a.jsonl")
    answers.save(tmp_path / "a.csv")
    assert list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())) == answers
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["question"], second["answer"]) == ("'" + ANSWERED["question"], "")
    assert answers.to_pandas()["id"].tolist() == ["1", "2"]
    assert "<b>" not in answers._repr_html_()


@pytest.mark.parametrize("name", ["a.jsonl", "a.CSV"])
@pytest.mark.parametrize(
    "earlier", [ANSWERED, SKIPPED, ANSWERED | {"abstain": True, "shots_used": 5, "missing_letters": ["B"]}]
)
def test_earlier_answers_are_replaced(name, earlier, tmp_path):
    Answers([earlier]).save(tmp_path / name)
    Answers([ANSWERED | {"id": "newer"}]).save(tmp_path / name)
    assert "newer" in (tmp_path / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("record", [ANSWERED | {"my notes": "keep"}, {"id": "1", "question": "Why?"}])
def test_a_file_with_other_columns_is_not_overwritten(name, record, tmp_path):
    Answers([record]).save(tmp_path / name)
    with pytest.raises(lab.LabError, match="holds something other than earlier answers"):
        answers_destination(tmp_path / name)


def test_the_ending_chooses_the_format(tmp_path):
    with pytest.raises(lab.LabError, match=r"End the name in \.jsonl or \.csv"):
        answers_destination(tmp_path / "a.txt")


def test_a_plan_adds_its_jobs_up_and_says_what_would_fail():
    jobs = [PlannedJob("base", 10, 2000, 10**9), PlannedJob("[b]sft", 30, 6000, 10**9, 8, 1500, 4, True)]
    plan = Plan(Path("run"), jobs, {"m": 2.5e9})
    text = " ".join(plan.text().split())
    assert "[b]sft (trained) 8 4 1,500 30 6,000 total 8 4 1,500 40 8,000" in text
    assert text.endswith(
        "2.5 GB for m Estimated disk: 2.00 GB in run, besides the models Nothing found that would fail."
    )
    assert Plan(Path("run"), problems=["No GPU."]).text() == "Would fail: No GPU."
