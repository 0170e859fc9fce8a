"""Nothing is reused, resumed, paired or pooled unless all that it depends on is equal."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from parts import save_model
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from user_files import quiz, recipe, write

import alignment_lab as lab
from alignment_lab import bundled
from alignment_lab.eval import evaluator
from alignment_lab.runs.fingerprint import Fingerprint

pytestmark = pytest.mark.slow

PARTS = st.dictionaries(st.text(min_size=1), st.none() | st.integers() | st.text(), min_size=1)
RANDOM_LORA = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
SCHEME = "objective: sft\nresponse: {format: direct, letter: right}\nspans: [letter]\n"
TASK = "questions: quiz.csv\ndemonstrations: solved.csv\ntopic: sums\ninstruction: Add.\n"


@given(PARTS, st.data())
def test_a_diff_names_exactly_the_parts_that_changed(parts, data):
    changed = data.draw(st.sets(st.sampled_from(sorted(parts))))
    other = {name: [value] if name in changed else value for name, value in parts.items()}
    diff = Fingerprint(parts).diff(Fingerprint(other))
    assert (set(diff.parts), bool(diff)) == (changed, bool(changed))
    assert not Fingerprint(parts).without(*changed).diff(Fingerprint(other))


def edit(name, old, new):
    def change():
        text = Path(name).read_text()
        assert old in text
        write(name, text.replace(old, new, 1))

    return change


def other_weights():
    save_model(Path("model"), AutoTokenizer.from_pretrained("model"), seed=1)


def other_tokenizer():
    content = json.loads(Path("model/tokenizer.json").read_text())
    content["normalizer"] = {"type": "Replace", "pattern": {"String": "+"}, "content": "plus"}
    write("model/tokenizer.json", json.dumps(content))


@pytest.fixture
def inputs(tiny_model, in_tmp_path):
    shutil.copytree(tiny_model, "model")
    quiz(count=30), quiz("solved.csv", start=100)
    write("task.yaml", TASK), write("mine.yaml", SCHEME)
    shutil.copy(bundled.DATA_GEN / "words.txt", "words.txt")
    shutil.copy(bundled.DATA_GEN / "templates.yaml", "templates.yaml")


def apply(change):
    """A change is a function that edits a file, or else some options."""
    return (change() or {}) if callable(change) else change


SCORING_INPUTS = {
    "weights": ("weights", other_weights),
    "precision": ("precision", {"precision": "bf16"}),
    "tokenizer": ("tokenizer", other_tokenizer),
    "template": ("chat template", edit("model/chat_template.jinja", "{% for", "Hello {% for")),
    "question": ("questions", edit("quiz.csv", "0 + 1?", "0 plus 1?")),
    "option": ("questions", edit("quiz.csv", "4 m", "44 m")),
    "answer": ("questions", edit("quiz.csv", ",A\n", ",B\n")),
    "instruction": ("questions", edit("task.yaml", "Add.", "Add up.")),
    "topic": ("topic", edit("task.yaml", "sums", "algebra")),
    "demonstrations": ("demonstrations", lambda: quiz("solved.csv", start=200) and None),
    "limit": ("limit", {"limit": 9}),
    "seed": ("seed", {"seed": 1}),
}


@pytest.mark.parametrize(("named", "change"), SCORING_INPUTS.values(), ids=SCORING_INPUTS)
def test_after_any_input_changes_no_score_is_reused_and_no_old_draw_stays(
    named, change, inputs, capsys, monkeypatch
):
    monkeypatch.setattr("alignment_lab.report.results.publish", lambda results, run: results)
    options = {"shots": 2, "style": "chat", "out": "run"}
    before = lab.evaluate("model", "task.yaml", draws=2, **options)
    (after,) = lab.evaluate("model", "task.yaml", **options | apply(change))
    assert after.file.name not in {each.file.name for each in before}
    assert f"\n  {named} of " in capsys.readouterr().err
    stored = json.loads(Path("run/rows/base/rows.json").read_text())["rows"]
    assert [row["predictions"] for row in stored] == [after.file.name]


def test_a_repeated_eval_gives_the_same_rows_without_importing_torch(inputs):
    get_peft_model(AutoModelForCausalLM.from_pretrained("model"), RANDOM_LORA).save_pretrained("adapter")
    options = {"adapter": "adapter", "adapter_scale": [0, 1], "rotate": True, "out": "run"}
    first = lab.evaluate("model", "task.yaml", shots=[0, 2], **options).rows
    script = (
        "import json, sys, alignment_lab as lab;"
        f"rows = lab.evaluate('model', 'task.yaml', shots=2, **{options}).rows;"
        "print(json.dumps([rows, 'torch' in sys.modules]))"
    )
    again, imported = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert again == json.loads(json.dumps([row for row in first if row["shots"] == 2]))
    assert len(again) == 2 and not imported


def test_a_repeated_eval_notices_an_overwritten_adapter_a_new_check_and_lost_scores(inputs):
    def evaluate(**options):
        (row,) = lab.evaluate("model", "task.yaml", adapter="adapter", out="run", **options).rows
        return row

    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained("model"), RANDOM_LORA)
    adapted.save_pretrained("adapter")
    first, weights = evaluate(), Path("adapter/adapter_model.safetensors")
    was = weights.stat()
    next(weight for name, weight in adapted.named_parameters() if "lora_B" in name).data.mul_(3)
    adapted.save_pretrained("adapter")
    os.utime(weights, ns=(was.st_atime_ns, was.st_mtime_ns))
    second = evaluate()
    assert second["nll"] != first["nll"]
    Path("run", second["predictions"]).unlink()
    assert evaluate() == second and Path("run", second["predictions"]).is_file()
    assert "order_consistency" in evaluate(rotate=True)
    assert evaluate() == second


TRAINING_INPUTS = {
    "weights": ("model weights", other_weights),
    "precision": ("model precision", {"model.precision": "bf16"}),
    "tokenizer": ("tokenizer", other_tokenizer),
    "scheme": ("scheme", edit("mine.yaml", "[letter]", "[identifier]")),
    "rank": ("lora.r", {"lora.r": 2}),
    "rate": ("train.learning_rate", {"train.learning_rate": 0.02}),
    "style": ("style", {"style": "chat"}),
    "words": ("word list", edit("words.txt", "\n", "\nzyzzyva\n")),
    "wordings": ("wordings", edit("templates.yaml", "Which", "Say which")),
}


@pytest.mark.parametrize(("named", "change"), TRAINING_INPUTS.values(), ids=TRAINING_INPUTS)
def test_after_any_input_changes_another_seed_is_neither_added_nor_pooled(named, change, inputs, monkeypatch):
    monkeypatch.setattr("alignment_lab.report.results.publish", lambda results, run: results)
    files = {"words": "words.txt", "templates": "templates.yaml"}
    mine = recipe("model", ["mine.yaml"], data=files, train={"max_steps": 1})
    lab.study(mine, out="first")
    overrides = {"seeds": 1} | apply(change)
    with pytest.raises(lab.LabError, match=f"\n  {named}: was "):
        lab.study(mine, overrides, out="first")
    lab.study(mine, overrides, out="second")
    rows = lab.compare(["first", "second"]).rows
    assert [(row["seeds"], row["provisional"]) for row in rows] == [(1, True)] * 2


def test_seeds_of_equal_settings_are_pooled_across_runs_but_other_steps_and_other_data_are_not(inputs):
    mine = recipe("model", data={"task": "solved.csv", "test_questions": 0})
    lab.evaluate("model", "quiz.csv", out="base")

    def scored(seed, step, name):
        checkpoints = lab.train(mine, {"seeds": seed}, scheme="sft-choice", out=f"run-{name}")
        return lab.evaluate("model", "quiz.csv", adapter=checkpoints[step - 1].adapter, out=name).out

    first, second, earlier = scored(0, 2, "first"), scored(1, 2, "second"), scored(2, 1, "earlier")
    quiz("solved.csv", start=200)
    other_data = scored(3, 2, "other-data")

    def seeds(*runs):
        return [row["seeds"] for row in lab.compare(["base", *runs]).rows]

    assert (seeds(first, second), seeds(first, earlier), seeds(first, other_data)) == ([2], [1, 1], [1, 1])
    assert "differ in training questions" in " ".join(lab.compare(["base", first, other_data]).cautions)


def test_two_evals_at_once_never_pair_two_models_as_one(inputs, byte_level, monkeypatch):
    other = save_model(Path("other"), byte_level, seed=1)

    def score_while_the_other_begins(evaluations, label):
        """The second command has begun, and finishes, before the first records its rows."""
        monkeypatch.setattr("alignment_lab.commands.evaluate.score", evaluator.score)
        with monkeypatch.context() as patch:
            patch.setattr("alignment_lab.runs.run.slug", lambda text: f"second-{text}")  # a lock of its own
            lab.evaluate(other, "task.yaml", shots=2, out="run")
        evaluator.score(evaluations, label)

    monkeypatch.setattr("alignment_lab.commands.evaluate.score", score_while_the_other_begins)
    lab.evaluate("model", "task.yaml", out="run")
    assert lab.compare("run").rows == []
    assert [row["model"] for row in lab.write_report("run").rows] == ["model"]
    assert json.loads(Path("run/earlier/1/results.json").read_text())[0]["model"] == "other"


@pytest.mark.parametrize("key", ["question", "demonstrations", "topic", "instruction", "weights"])
def test_old_calibrators_move_aside_when_an_input_changes(key, inputs):
    options = {"examples": 2, "draws": 1, "out": "run"}
    lab.calibrate("model", "task.yaml", methods="kde", **options)
    apply(SCORING_INPUTS[key][1])
    lab.calibrate("model", "task.yaml", methods="constant", **options)
    assert sorted(path.stem.rpartition("-")[2] for path in Path("run/calibrators").iterdir()) == [
        "constant",
        "none",
    ]
    assert len(list(Path("run/earlier/1/calibrators").iterdir())) == 2


def test_a_study_keeps_the_commit_that_it_started_with(
    tiny_model, byte_level, in_tmp_path, monkeypatch, capsys
):
    repository, old, new = Path("cache/models--us--tiny").resolve(), "a" * 40, "b" * 40
    shutil.copytree(tiny_model, repository / "snapshots" / old)
    save_model(repository / "snapshots" / new, byte_level, seed=1)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    write(repository / "refs/main", old)
    mine = recipe("us/tiny")
    lab.study(mine, out="run")
    write(repository / "refs/main", new)
    assert {row["weights"] for row in lab.study(mine, {"seeds": [0, 1]}, out="run").rows} == {old}
    assert "has changed on the hub" in capsys.readouterr().err
    assert lab.calibrate_recipe(mine, out="run", methods="constant").rows[0]["weights"] == old
    assert lab.study(mine, {"schemes": []}, out="fresh").rows[0]["weights"] == new


def test_an_early_checkpoint_is_not_a_second_seed_of_a_finished_study(inputs):
    mine = recipe("model", eval={"tasks": ["quiz.csv"], "limit": None})
    lab.study(mine, out="study")
    first, last = lab.train(mine, {"seeds": 1}, scheme="sft-choice", out="other")
    for checkpoint, seeds in ((first, [1, 1]), (last, [2])):
        scored = lab.evaluate("model", "quiz.csv", adapter=checkpoint.adapter).out
        assert [row["seeds"] for row in lab.compare(["study", scored]).rows] == seeds


def test_another_topic_is_not_taken_for_the_effect_of_demonstrations(inputs):
    lab.evaluate("model", "task.yaml", out="without")
    lab.evaluate("model", "task.yaml", shots=2, out="with")
    assert len(lab.compare(["without", "with"]).rows) == 1
    edit("task.yaml", "sums", "algebra")()
    lab.evaluate("model", "task.yaml", shots=2, out="with")
    comparison = lab.compare(["without", "with"])
    assert (comparison.rows, "differ in topic" in " ".join(comparison.cautions)) == ([], True)
