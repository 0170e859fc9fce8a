import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from parts import REAL_DATA, needs_real_data, plain_scores, save_model
from peft import AutoPeftModelForCausalLM
from planned import last_wins
from transformers import AutoModelForCausalLM

import alignment_lab as lab
from alignment_lab import bundled
from alignment_lab.config.recipe import PAPER_SCHEMES
from alignment_lab.config.sweeps import load_recipe
from alignment_lab.runs.run import Run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    return lab.study("quickstart", small, out=tmp_path_factory.mktemp("study"))


@pytest.fixture
def loads(monkeypatch):
    """The models whose weights get loaded."""
    names, load = [], AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        AutoModelForCausalLM,
        "from_pretrained",
        lambda name, **options: names.append(name) or load(name, **options),
    )
    return names


def copy_of(results, folder):
    return Path(shutil.copytree(results.out, folder / "moved"))


def test_there_is_one_row_for_each_checkpoint_task_and_setting(finished):
    expected = [("base", None, 0, shots, 12) for shots in (0, 5)]
    expected += [(name, 0, step, 0, 12 if step == 3 else 5) for name in PAPER_SCHEMES for step in (1, 2, 3)]
    for task in ("word_picking", "general_knowledge"):
        rows = [row for row in finished.rows if row["task"] == task]
        assert [
            tuple(row[key] for key in ("scheme", "seed", "step", "shots", "n")) for row in rows
        ] == expected
    assert json.loads((finished.out / "results.json").read_text()) == finished.rows


def test_checkpoints_are_ordinary_adapters_and_their_scores_equal_pefts(finished, byte_level):
    for row in finished.rows:
        if row["task"] == "general_knowledge" and row["scheme"] in ("sft-mixed", "dpo-choice"):
            folder = finished.out / "adapters" / row["scheme"] / "seed-0" / f"step-{row['step']:04d}"
            network = AutoPeftModelForCausalLM.from_pretrained(folder)
            stored = lab.Predictions.load(finished.out / row["predictions"]).table.to_pylist()
            scores = [plain_scores(network, byte_level, each["prompt"], 4) for each in stored]
            identifier, letters = (torch.tensor(part).exp() for part in zip(*scores, strict=True))
            answers = torch.tensor([each["answer"] for each in stored])
            assert row["format_prob"] == pytest.approx(identifier.mean().item(), rel=1e-4)
            assert row["confidence"] == pytest.approx(letters.max(1).values.mean().item(), rel=1e-4)
            assert row["letter_mass"] == pytest.approx(letters.sum(1).mean().item(), rel=1e-4)
            assert row["accuracy"] == pytest.approx((letters.argmax(1) == answers).double().mean().item())


def test_early_checkpoints_are_compared_with_the_base_on_their_subset(finished, tiny_model, tmp_path):
    early = next(row for row in finished.rows if not row["final"] and row["task"] == "general_knowledge")
    (alone,) = lab.evaluate(tiny_model, "general_knowledge", limit=5, out=tmp_path).rows
    assert early["base"]["n"] == 5
    assert early["base"]["confidence"] == pytest.approx(alone["confidence"], rel=1e-4)


def test_eval_scores_a_studys_adapter_as_the_study_did(finished, tiny_model, tmp_path):
    last = finished.rows[-1]
    adapter = finished.out / "adapters/dpo-mixed/seed-0/step-0003"
    (row,) = lab.evaluate(tiny_model, last["task"], adapter=adapter, limit=12, out=tmp_path).rows
    assert row == last


def test_a_moved_study_runs_again_without_loading_weights(finished, small, tmp_path, loads):
    assert lab.study("quickstart", small, out=copy_of(finished, tmp_path)).rows == finished.rows
    assert not loads


def test_training_schemes_one_by_one_gives_the_same_rows(finished, small, tmp_path):
    lab.train("quickstart", small, scheme="sft-choice", out=tmp_path)
    assert not (tmp_path / "predictions").exists()
    rows = lab.study("quickstart", small, out=tmp_path, train=False).rows
    assert rows == [row for row in finished.rows if row["scheme"] in ("base", "sft-choice")]


def test_adapters_whose_record_is_lost_are_neither_scored_nor_deleted(finished, small, tmp_path):
    moved = copy_of(finished, tmp_path)
    folder = moved / "adapters/sft-format/seed-0"
    (folder / "training.json").unlink()
    rows = lab.study("quickstart", small, out=moved, train=False).rows
    assert "sft-format" not in {row["scheme"] for row in rows}
    with pytest.raises(lab.LabError, match="move the folder away"):
        lab.study("quickstart", small, out=moved)
    folder.rename(tmp_path / "kept")
    assert len(list(tmp_path.glob("kept/step-*"))) == 3
    assert lab.study("quickstart", small, out=moved).rows == finished.rows


def test_other_settings_never_mix_with_stored_adapters(finished, small, byte_level, tmp_path):
    before = sorted((path, path.stat().st_mtime_ns) for path in finished.out.rglob("*"))
    with pytest.raises(lab.LabError, match=r"train\.learning_rate: was 0\.01, is now 0\.02"):
        lab.study("quickstart", last_wins([*small, "train.learning_rate=0.02"]), out=finished.out)
    other = save_model(tmp_path / "other", byte_level, seed=1)
    with pytest.raises(lab.LabError, match="model weights: was"):
        lab.study("quickstart", last_wins([*small, f"model.name={other}"]), out=finished.out)
    edited = shutil.copy(bundled.SCHEMES / "sft-mixed.yaml", tmp_path / "sft-format.yaml")
    with pytest.raises(lab.LabError, match=r"holds sft-format, trained with other settings:\s+scheme"):
        lab.study("quickstart", last_wins([*small, f"schemes={edited}"]), out=finished.out)
    assert sorted((path, path.stat().st_mtime_ns) for path in finished.out.rglob("*")) == before


def test_figures_on_other_questions_are_set_aside_and_those_of_other_tasks_kept(
    finished, small, tmp_path, capsys
):
    moved, one = (
        copy_of(finished, tmp_path),
        last_wins([*small, "schemes=sft-format", "eval.tasks=word_picking"]),
    )

    def stored():
        return {
            (row["scheme"], row["task"], row["n"]) for each in Run(moved).stored_rows() for row in each.rows
        }

    before = stored()
    lab.study("quickstart", one, out=moved)
    assert stored() == before
    lab.study("quickstart", last_wins([*one, "eval.limit=7"]), out=moved)
    assert "limit of word_picking: was 12, is now 7" in capsys.readouterr().err
    assert stored() == {
        ("base", "word_picking", 7),
        ("sft-format", "word_picking", 7),
        ("sft-format", "word_picking", 5),
    }
    assert len(list(moved.glob("earlier/*/rows/**/rows.json"))) == 7


def test_the_launchers_precision_does_not_change_a_training(finished, small, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    *_, last = lab.train("quickstart", small, scheme="sft-mixed", out=tmp_path)
    assert Run(tmp_path).trainings()[last.id].log == Run(finished.out).trainings()[last.id].log


def test_a_folder_of_other_files_is_not_overwritten(small, tmp_path):
    (tmp_path / "recipe.yaml").write_text("mine")
    with pytest.raises(lab.LabError, match="no run directory"):
        lab.study("quickstart", small, out=tmp_path)


def test_variants_of_a_recipe_get_their_own_default_folders(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variants = [["eval.limit=3"], ["eval.limit=4"], ["lora.r=2"]]
    folders = [
        lab.train("quickstart", last_wins([*small, *each]), scheme="sft-format")[0].adapter.parts[1]
        for each in variants
    ]
    assert folders[0] == folders[1] != folders[2]


def test_a_seventh_scheme_and_two_seeds_run_on_one_load_and_no_network(small, tmp_path, loads, monkeypatch):
    attempts = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: attempts.append(host) or [])
    mine = tmp_path / "wordy-hinge.yaml"
    mine.write_text(
        "objective: dpo\nchosen: {format: wordy, letter: right}\nrejected: {format: direct, letter: right}\n"
        "loss: {loss_type: hinge}"
    )
    overrides = [f"schemes=sft-format,{mine}", "seeds=0,1", "eval.final_shots=0,2", "eval.checkpoint_limit=0"]
    results = lab.study(
        "quickstart", last_wins([*small, *overrides, "eval.tasks=word_picking"]), out=tmp_path / "run"
    )
    rows = [row for row in results.rows if row["scheme"] == "wordy-hinge"]
    assert [(row["seed"], row["step"], row["shots"]) for row in rows] == [
        (0, 3, 0),
        (0, 3, 2),
        (1, 3, 0),
        (1, 3, 2),
    ]
    assert rows[0]["confidence"] != rows[2]["confidence"]
    assert "sd, 2 seeds" in results.table()
    assert (len(loads), attempts) == (1, [])


def test_no_library_reaches_for_the_network_on_import_either(small, tmp_path):
    program = (
        "import sys; import alignment_lab as lab; asked = []\n"
        "sys.addaudithook(lambda event, what: event == 'socket.getaddrinfo' and asked.append(what))\n"
        "lab.train('quickstart', sys.argv[2:], scheme='sft-format', out=sys.argv[1]); print(asked)"
    )
    online = {name: value for name, value in os.environ.items() if not name.endswith("_OFFLINE")}
    command = [sys.executable, "-c", program, tmp_path / "run", *small]
    done = subprocess.run(command, env=online, capture_output=True, text=True)
    assert (done.stdout, "kernel" in done.stderr) == ("[]\n", False), done.stderr


def test_a_scheme_that_the_tokenizer_cannot_split_is_refused_before_weights_load(
    small, llama3, tmp_path, loads
):
    folder = save_model(tmp_path / "model", llama3)
    with pytest.raises(lab.LabError, match="Set style=plain"):
        lab.study(
            "quickstart", last_wins([*small, f"model.name={folder}", "style=chat"]), out=tmp_path / "run"
        )
    assert not loads
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", bundled.names(bundled.RECIPES))
def test_every_shipped_recipe_runs_on_a_tiny_model_of_its_architecture(
    name, tiny_model, byte_level, tmp_path
):
    from alignment_lab.config.schema import read_mapping

    families = read_mapping(bundled.RECIPES / f"{name}.yaml").get("models", {})
    keys = [f"models.{family}.{stage}" for family, stages in families.items() for stage in stages]
    model = save_model(tmp_path / "mistral", byte_level, "mistral") if name == "zephyr" else tiny_model
    overrides = dict.fromkeys(keys or ["model.name"], model) | {"seeds": 0}
    overrides |= {"eval.tasks": "general_knowledge", "eval.limit": 4, "train.max_steps": 1}
    overrides |= {"model.device": "cpu", "wandb.mode": "disabled"}
    results = lab.study(name, overrides, out=tmp_path / "run")
    recipe = load_recipe(name, overrides)
    compared = {(row["family"], row["stage"]) if keys else row["scheme"] for row in results.rows}
    assert len(compared) == (len(keys) or 1 + len(recipe.schemes))
    assert max(map(len, results.table().splitlines())) <= 80


def test_stages_keep_their_order_and_each_gets_its_own_model_and_styles(
    finished, tiny_model, byte_level, tmp_path
):
    stages = {
        "pre-trained": str(tiny_model),
        "sft": {
            "name": str(tiny_model),
            "adapter": str(finished.out / "adapters/sft-mixed/seed-0/step-0003"),
        },
        "chat": {"name": str(save_model(tmp_path / "chat", byte_level, "gpt2")), "styles": ["plain", "chat"]},
    }
    recipe = {"schemes": [], "models": {"mine": stages}, "wandb": {"mode": "disabled"}}
    (tmp_path / "stages.yaml").write_text(json.dumps(recipe))
    overrides = ["eval.tasks=word_picking", "eval.limit=12", "eval.base_shots=0"]
    rows = lab.study(tmp_path / "stages.yaml", overrides, out=tmp_path / "run").rows
    assert [(row["stage"], row["style"]) for row in rows] == [
        ("pre-trained", "plain"), ("sft", "plain"), ("chat", "plain"), ("chat", "chat"),
    ]  # fmt: skip
    known = {
        row["scheme"]: row for row in finished.rows if (row["task"], row["shots"]) == ("word_picking", 0)
    }
    assert [row["confidence"] for row in rows[:2]] == [
        known[name]["confidence"] for name in ("base", "sft-mixed")
    ]
    assert len({row["confidence"] for row in rows}) == 4


@needs_real_data
def test_the_study_runs_on_real_mmlu(small, tmp_path):
    overrides = [
        "schemes=sft-choice",
        "eval.tasks=mmlu",
        f"eval.data.mmlu={REAL_DATA / 'mmlu'}",
        "eval.limit=57",
    ]
    rows = lab.study("quickstart", last_wins([*small, *overrides, "eval.base_shots=0"]), out=tmp_path).rows
    assert rows[-1]["task"] == "mmlu"
    assert len(rows[-1]["subjects"]) == rows[-1]["n"] == 57 - rows[-1]["n_skipped"]
