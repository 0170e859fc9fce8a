"""No model is scored on a question that it was trained on, and no other question is left out."""

import json
import shutil
from pathlib import Path

import pytest
from parts import save_model
from transformers import AutoModelForCausalLM
from user_files import questions_scored, quiz, recipe, write

import alignment_lab as lab

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]
ALL = {f"{n} + 1?" for n in range(60)}


def on_own_data(model, scored="quiz.csv", **train):
    quiz(count=60)
    return recipe(model, data={"task": "quiz.csv"}, train=train, eval={"tasks": [scored], "limit": None})


def trained(rows, seed=0):
    """The first rows of the data file, which is in training order."""
    lines = Path(f"run/data/seed-{seed}/sft-choice.jsonl").read_text().splitlines()[:rows]
    return {json.loads(line)["prompt"].split("Question: ")[1].partition("\n")[0] for line in lines}


@pytest.mark.parametrize(("train", "rows"), [({}, 16), ({"max_steps": 4, "stop_loss": 100}, 8)])
def test_a_study_leaves_out_exactly_the_questions_that_training_reached(train, rows, tiny_model):
    mine = on_own_data(tiny_model, **train)
    results = lab.study(mine, out="run")
    assert questions_scored(results, 0) == questions_scored(results) == ALL - trained(rows)
    assert (results.rows[0]["n_trained"], results.rows[0]["partial"]) == (rows, "")
    assert lab.study(mine, out="run").rows == results.rows
    assert not Path("run/earlier").exists()


def test_all_seeds_of_a_study_are_scored_on_the_questions_that_none_of_them_reached(tiny_model):
    results = lab.study(on_own_data(tiny_model), {"seeds": [0, 1]}, out="run")
    assert trained(16) != trained(16, seed=1)
    assert (
        questions_scored(results, 1)
        == questions_scored(results, 2)
        == ALL - trained(16) - trained(16, seed=1)
    )


def test_an_instruction_on_either_side_hides_no_trained_question(tiny_model):
    quiz(count=60)
    for name in ("first", "second"):
        write(f"{name}.yaml", f"questions: quiz.csv\ninstruction: Take the {name} look.\n")
    *_, last = lab.train(recipe(tiny_model, data={"task": "first.yaml"}), scheme="sft-choice", out="run")
    for task in ("quiz.csv", "first.yaml", "second.yaml"):
        assert questions_scored(lab.evaluate(tiny_model, task, adapter=last.adapter)) == ALL - trained(16)


def test_a_copied_adapter_remembers_its_questions_and_its_base(tiny_model, byte_level):
    first, _ = lab.train(on_own_data(tiny_model), scheme="sft-choice", out="run")
    adapter, reached = shutil.copytree(first.adapter, "mine"), trained(8)
    shutil.rmtree("run")
    results = lab.evaluate(tiny_model, "quiz.csv", adapter=adapter)
    assert questions_scored(results) == ALL - reached
    assert [results.rows[0][key] for key in ("scheme", "seed", "step")] == ["sft-choice", 0, 1]

    AutoModelForCausalLM.from_pretrained(tiny_model).save_pretrained("copy", max_shard_size="50KB")
    byte_level.save_pretrained("copy")
    assert lab.evaluate("copy", "quiz.csv", adapter=adapter).rows[0]["nll"] == results.rows[0]["nll"]
    with pytest.raises(lab.LabError, match=r"was trained on .* has other weights"):
        lab.evaluate(save_model(Path("other"), byte_level, seed=1), "quiz.csv", adapter=adapter)


def test_a_later_stage_remembers_the_questions_of_the_one_that_it_started_from(tiny_model):
    mine = on_own_data(tiny_model, sft={"max_steps": 3}, dpo={"max_steps": 1})
    *_, last = lab.train(mine, scheme="dpo-after-sft", out="run")
    assert (last.step, lab.evaluate(tiny_model, "quiz.csv", adapter=last.adapter).rows[0]["n_trained"]) == (
        1,
        24,
    )
