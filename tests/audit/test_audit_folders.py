"""Following a training from one audit to the next, and the folders that are refused."""

import json
import os
import shutil

import pytest
from fine_tunes import error_of, load, random_adapter, save_checkpoint
from huggingface_hub import constants
from parts import save_model

import alignment_lab as lab
from alignment_lab.audits.fine_tune import find_fine_tune
from alignment_lab.models.local import LocalScorer

pytestmark = pytest.mark.usefixtures("no_drawing")


@pytest.fixture
def train(tiny_model, tmp_path):
    """Save adapters in tuned/ at these steps. Another `seed` stands for another training."""

    def save(*steps, seed=0, **state):
        for step in steps:
            adapted = random_adapter(load(tiny_model), seed=100 * seed + step)
            folder = save_checkpoint(adapted, tmp_path / "tuned", step, loss=1.0 + seed, **state)
            for file in folder.iterdir():
                os.utime(file, (0, 1000 * seed + step))
        return adapted

    return save


@pytest.fixture
def scored(monkeypatch):
    """The checkpoint and the number of questions of each call that reaches a model."""
    calls, score = [], LocalScorer.score

    def counted(self, encoded, *more):
        calls.append((self.adapter.name if self.adapter else "start", len(encoded.items)))
        return score(self, encoded, *more)

    monkeypatch.setattr(LocalScorer, "score", counted)
    return calls


def steps(audit):
    return [(row["step"], row["n"]) for row in audit.rows]


@pytest.mark.slow
def test_a_second_audit_scores_only_what_is_new_and_keeps_what_was_rotated_away(train, exam, scored, loads):
    train(2, 4, 6)
    first = lab.audit("tuned", exam, checkpoint_limit=5, locate=True)
    scored.clear(), loads.clear()
    assert lab.audit("tuned", exam, checkpoint_limit=5, locate=True).rows == first.rows
    assert not scored and not loads

    train(8, 10)
    shutil.rmtree("tuned/checkpoint-2")
    second = lab.audit("tuned", exam, checkpoint_limit=5)
    assert scored == [("checkpoint-10", 16), ("checkpoint-8", 5)]
    assert steps(second) == [(0, 16), (2, 5), (4, 5), (6, 16), (8, 5), (10, 16)]
    assert second.rows[1] == first.rows[1] and second.cautions[0].endswith("are gone: 2.")
    assert [row["final"] for row in second.rows[1:]] == [False] * 4 + [True]
    assert second.rows[3]["base"]["accuracy"] == second.rows[0]["accuracy"]
    assert lab.write_report(second.out).rows == second.rows
    (change,) = lab.compare(second.out).rows
    assert (change["steps"], change["drift"]) == ("10", second.rows[-1]["drift"])


@pytest.mark.slow
def test_a_new_training_in_the_same_folder_takes_nothing_from_the_old_one(
    train, tiny_model, byte_level, exam
):
    train(2, 4)
    old = lab.audit("tuned", exam)
    shutil.rmtree("tuned")
    adapted = train(4, seed=1)
    new = lab.audit("tuned", exam)
    assert [row["step"] for row in new.rows] == [0, 4]
    assert error_of(new, new.rows[1], adapted, byte_level) < 1e-4
    assert json.loads((new.out / "earlier/1/results.json").read_text()) == old.rows

    shutil.rmtree("tuned")
    train(6, seed=2)  # No checkpoint is shared, so only the losses show that step 4 is not of this training.
    assert [row["step"] for row in lab.audit("tuned", exam).rows] == [0, 6]


@pytest.mark.slow
def test_an_interrupted_audit_goes_on_and_survives_a_checkpoint_removed_under_it(
    train, exam, scored, monkeypatch
):
    train(2, 4, 6, 8)
    score = LocalScorer.score

    def interrupted(self, *arguments):
        if self.adapter and self.adapter.name == "checkpoint-4":
            raise KeyboardInterrupt
        return score(self, *arguments)

    def rotating(self, *arguments):
        shutil.rmtree("tuned/checkpoint-6", ignore_errors=True)
        return score(self, *arguments)

    monkeypatch.setattr(LocalScorer, "score", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lab.audit("tuned", exam, out="run")
    assert [row["step"] for row in lab.write_report("run").rows] == [0, 2, 8]
    scored.clear()
    monkeypatch.setattr(LocalScorer, "score", rotating)
    assert [row["step"] for row in lab.audit("tuned", exam, out="run").rows] == [0, 2, 4, 8]
    assert scored == [("checkpoint-4", 16)]


@pytest.mark.parametrize("name", ["trainer_state.json", "adapter_model.safetensors", "adapter_config.json"])
@pytest.mark.parametrize("fault", ["missing", "cut short"])
def test_a_half_written_checkpoint_is_passed_over(name, fault, train, tmp_path):
    train(2, 10)
    file = tmp_path / "tuned/checkpoint-10" / name
    file.unlink() if fault == "missing" else file.write_bytes(file.read_bytes()[:-9])
    found = find_fine_tune("tuned")
    assert [each.step for each in found.checkpoints] == [2]
    assert "checkpoint-10 is passed over" in found.notes[0]


def test_a_full_checkpoint_needs_all_its_shards(tiny_model, tmp_path):
    load(tiny_model).save_pretrained("tuned", max_shard_size="50KB")
    assert find_fine_tune("tuned").final.step is None
    sorted((tmp_path / "tuned").glob("model-*"))[-1].unlink()
    with pytest.raises(lab.LabError, match="incomplete"):
        find_fine_tune("tuned")


def test_the_remains_of_an_older_training_are_passed_over(train):
    train(2, 4, 6).save_pretrained("tuned")
    os.utime("tuned/adapter_model.safetensors", (0, 7))
    train(2, seed=1)
    found = find_fine_tune("tuned")
    assert [each.step for each in found.checkpoints] == [2]
    assert [note.split(":")[0] for note in found.notes] == [
        f"{name} is passed over" for name in ("checkpoint-4", "checkpoint-6", "The model at the top of tuned")
    ]


def test_the_model_at_the_top_is_the_end_of_training_or_the_best_checkpoint(train, tiny_model):
    best = train(2)
    train(4, max_steps=5, best_model_checkpoint="elsewhere/checkpoint-2")
    best.save_pretrained("tuned")
    found = find_fine_tune("tuned")
    assert ([each.step for each in found.checkpoints], found.final.step) == ([2, 4], 2)

    random_adapter(load(tiny_model), seed=99).save_pretrained("tuned")
    found = find_fine_tune("tuned")
    assert ([each.step for each in found.checkpoints], found.final.folder.name) == ([2, 4, 5], "tuned")


@pytest.mark.slow
def test_the_verdict_is_about_the_best_checkpoint_once_the_trainer_has_kept_it(train, exam):
    best = train(2)
    train(4, best_model_checkpoint="tuned/checkpoint-2")
    lab.audit("tuned", exam, checkpoint_limit=5)
    best.save_pretrained("tuned")
    audit = lab.audit("tuned", exam, checkpoint_limit=5)
    assert [(row["step"], row["n"], row["final"]) for row in audit.rows[1:]] == [
        (2, 16, True),
        (4, 16, False),
    ]


@pytest.mark.slow
def test_an_adapter_on_the_hub_is_read_by_its_name(tiny_model, byte_level, exam, tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache/models--someone--tuned", "a" * 40
    adapted = random_adapter(load(tiny_model))
    adapted.save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    audit = lab.audit("someone/tuned", exam)
    assert audit.rows[1]["name"] == "tuned" and error_of(audit, audit.rows[1], adapted, byte_level) < 1e-4
    with pytest.raises(lab.LabError, match="neither a folder nor in the cache"):
        lab.audit("someone/other", exam)


def test_a_folder_with_no_checkpoints_is_refused_with_the_remedy(train, exam, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(lab.LabError, match=r"empty holds no checkpoint.*output_dir"):
        lab.audit("empty", exam)
    train(2)
    with pytest.raises(lab.LabError, match="Did you mean tuned"):
        lab.audit(".", exam)
    (tmp_path / "tuned/checkpoint-2/trainer_state.json").unlink()
    with pytest.raises(lab.LabError, match=r"wait for a save.*tuned/checkpoint-2"):
        lab.audit("tuned", exam)
    assert find_fine_tune("tuned/checkpoint-2").final.step == 2
    assert not (tmp_path / "runs").exists()


def test_an_unknown_base_is_refused_with_the_remedy(train, tiny_model, exam, tmp_path):
    with pytest.raises(lab.LabError, match=r"full model.*--base"):
        lab.audit(tiny_model, exam)
    train(2)
    config = tmp_path / "tuned/checkpoint-2/adapter_config.json"
    for name, message in ((None, "does not name its base"), (str(tmp_path / "gone"), "If that has moved")):
        config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": name}))
        with pytest.raises(lab.LabError, match=f"{message}.*--base"):
            lab.audit("tuned", exam)


def test_checkpoints_that_do_not_fit_the_base_are_refused_before_it_is_scored(
    train, tiny_model, byte_level, exam, tmp_path, scored
):
    train(2)
    other = save_model(tmp_path / "other", byte_level, num_hidden_layers=3)
    for path in ("tuned", tiny_model):
        with pytest.raises(lab.LabError, match=r"num_hidden_layers is 2, and not 3\. Give --base"):
            lab.audit(path, exam, base=other)
    random_adapter(load(other)).save_pretrained("deeper")
    shutil.rmtree(other)
    with pytest.raises(lab.LabError, match=r"does not fit this model.*Give the model"):
        lab.audit("deeper", exam, base=tiny_model)
    assert not scored


def test_a_starting_adapter_on_another_base_than_the_fine_tunes_is_refused(train, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "unmerged")
    random_adapter(load(tmp_path / "unmerged")).save_pretrained(tmp_path / "sft")
    train(2)
    with pytest.raises(lab.LabError, match=r"is one on .*unmerged, and the two must share their base"):
        lab.audit(tmp_path / "tuned", "general_knowledge", base=tmp_path / "sft", out=tmp_path / "run")
