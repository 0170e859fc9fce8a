import re
import shutil
from pathlib import Path

import claims
import pytest
import run_claims
import short_mmlu
import yaml
from parts import REAL_DATA, ROOT, needs_real_data, save_model
from small_data import write_data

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


def test_the_stored_schemes_pair_on_all_the_questions_and_name_no_folder_of_their_machine():
    results = ROOT / "reproduction/results"
    assert {row["n"] for row in lab.compare(results / claims.SCHEMES).rows if row["task"] == "mmlu"} == {1000}
    assert not any(re.search(r'[ "]/\w', path.read_text()) for path in results.rglob("run.json"))


@pytest.fixture
def small_experiment(tiny_model, byte_level, in_tmp_path, monkeypatch):
    """The real recipes, with tiny models and twelve questions."""
    aligned = save_model(Path("aligned"), byte_level, intermediate_size=48)
    (aligned / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    Path("reproduction").mkdir()
    for name in ("schemes.yaml", "instruct.yaml"):
        text = (ROOT / "reproduction" / name).read_text().replace("bf16", "fp32")
        text = text.replace("HuggingFaceTB/SmolLM2-1.7B-Instruct", str(aligned))
        recipe = yaml.safe_load(text.replace("HuggingFaceTB/SmolLM2-1.7B", str(tiny_model)))
        if "train" in recipe:
            recipe["train"] |= {"max_steps": 2, "warmup_steps": 0}
            recipe["data"] |= {"questions": 16, "test_questions": 4}
        Path("reproduction", name).write_text(yaml.safe_dump(recipe, sort_keys=False))
    monkeypatch.setattr(run_claims, "SCORED", 12)
    monkeypatch.setattr(run_claims, "SETS_OF_EXAMPLES", 2)
    return ["--data", str(write_data(Path("data")) / "mmlu"), "--store", "--only"]


@pytest.mark.slow
def test_parts_from_several_machines_join_and_nothing_is_scored_twice(small_experiment, capsys):
    def on_a_new_machine(*parts):
        shutil.rmtree("runs", ignore_errors=True)
        run_claims.main([*small_experiment, *parts])
        return capsys.readouterr()

    assert "base: scoring" in on_a_new_machine("base", "sft-choice:0").err
    second = on_a_new_machine("base", "sft-choice:0", "sft-choice:1", "instruct").err
    assert "seed 1: scoring" in second and "aligned: scoring" in second
    assert not re.search("base: scoring|pre-trained: scoring|seed 0: ", second)
    tables = on_a_new_machine("examples", "labels").out

    stored = [part.name for part in run_claims.parts() if part.is_stored]
    assert stored == ["base", "sft-choice:0", "instruct", "examples", "labels", "sft-choice:1"]
    assert "| sft-choice | 2 |" in tables and "| temperature, 200 labels |" in tables
    assert "(plain); " in tables and "keep calibration | not run |" in tables
    assert not any("differ in" in each for each in lab.compare(run_claims.RESULTS / claims.INSTRUCT).cautions)
    for group in claims.mmlu_groups(run_claims.RESULTS / claims.EXAMPLES):
        draws = group.first.calibration.draws
        confidences = [
            each.apply(group.first.file.hashed).scores.confidence for each in claims.calibrators(group)
        ]
        assert [each.mean() for each in confidences] == pytest.approx([draw.confidence for draw in draws])
    assert not any("?" in path.read_text() for path in run_claims.RESULTS.rglob("calibrators/*"))
