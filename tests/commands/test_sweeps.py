import pytest
from parts import save_model
from planned import last_wins

import alignment_lab as lab
from alignment_lab.config.sweeps import load_variants

pytestmark = pytest.mark.slow

BRIEF = ["train.max_steps=2", "eval.checkpoint_limit=0", "eval.tasks=word_picking", "eval.base_shots=0"]


def test_lists_make_a_grid_in_which_each_value_is_checked():
    variants = load_variants("quickstart", ["train.learning_rate=[1e-4,5e-4]", "lora.r=[4,8,16]"])
    assert len(variants) == 6
    assert variants[-1].values == {"lora.r": 16, "train.learning_rate": 5e-4}
    assert (variants[-1].recipe.lora.r, variants[0].recipe.train.learning_rate) == (16, 1e-4)
    for override, message in [("lora.r=[4,0]", "lora.r is 0"), ("train.dpo.beta=[0.1,1e-1]", "twice")]:
        with pytest.raises(lab.LabError, match=message):
            load_variants("quickstart", [override])


def test_a_sweep_scores_each_base_once_and_equals_separate_studies(small, tiny_model, byte_level, tmp_path):
    other = save_model(tmp_path / "other", byte_level, seed=1)
    common = last_wins([*small, *BRIEF, "schemes=sft-format,dpo-choice"])
    swept = lab.study(
        "quickstart",
        last_wins([*common, f"model.name=[{tiny_model},{other}]", "train.dpo.beta=[0.1,2]"]),
        out=tmp_path / "swept",
    )
    assert [(row["model"], row["scheme"], row["variant"].get("train.dpo.beta")) for row in swept.rows] == [
        (str(model), *rest)
        for model in (tiny_model, other)
        for rest in [("base", None), ("sft-format", None), ("dpo-choice", 0.1), ("dpo-choice", 2)]
    ]
    alone = lab.study(
        "quickstart", last_wins([*common, f"model.name={other}", "train.dpo.beta=2"]), out=tmp_path / "alone"
    )
    assert swept.rows[-1]["confidence"] == alone.rows[-1]["confidence"] != swept.rows[-2]["confidence"]
    assert lab.study(swept.out / "recipe.yaml", out=swept.out).rows == swept.rows


def test_adding_a_value_extends_the_same_study(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = lab.train("quickstart", last_wins([*small, *BRIEF, "lora.r=[2,4]"]), scheme="sft-format")
    stamps = [each.adapter.stat().st_mtime_ns for each in first]
    second = lab.train("quickstart", last_wins([*small, *BRIEF, "lora.r=[2,4,6]"]), scheme="sft-format")
    assert (second[:4], len(second)) == (first, 6)
    assert [each.adapter.stat().st_mtime_ns for each in first] == stamps
