import math
import re

import pytest
from parts import ROOT, plain_logprobs, tiny_network
from planned import jobs_of, last_wins
from steps import assert_same_gradients, train_job

import alignment_lab as lab
from alignment_lab.training.objectives import OBJECTIVES

pytestmark = pytest.mark.slow


def last_block(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[-1]


@pytest.fixture
def focal(tmp_path, monkeypatch):
    """The path of the manual's scheme, after its objective is added as the manual says."""
    names = {}
    exec(last_block("training.md", "python"), names)
    monkeypatch.setitem(OBJECTIVES, "focal", names["FocalScheme"])
    (tmp_path / "focal.yaml").write_text(last_block("training.md", "yaml"))
    return tmp_path / "focal.yaml"


def test_the_added_objective_computes_the_focal_loss_with_any_accumulation(focal, byte_level):
    focal.write_text(focal.read_text() + "anchor: 1\n")
    jobs = [
        jobs_of(byte_level, [focal], ["train.options.optim=sgd", f"train.accumulation_steps={parts}"])[0]
        for parts in (1, 4)
    ]
    (whole, log, _), (split, *_) = (train_job(tiny_network(), byte_level, job) for job in jobs)
    model, sequences = tiny_network(), [row.sequences()[0] for row in jobs[0].rows[:8]]
    letters = [plain_logprobs(model, ids)[-3, ids[-2]].item() for ids in sequences]
    assert log[0]["loss"] == pytest.approx(
        sum(-((1 - math.exp(each)) ** 3) * each for each in letters) / 8, rel=1e-5
    )
    assert_same_gradients(split, whole)


def test_a_study_takes_the_added_objective_and_the_anchored_scheme(focal, small, tmp_path):
    (tmp_path / "held.yaml").write_text(last_block("prevention.md", "yaml"))
    schemes = f"schemes={focal},{tmp_path / 'held.yaml'},kto-format,grpo-format"
    overrides = last_wins([*small, schemes, "eval.checkpoint_limit=0", "eval.tasks=general_knowledge"])
    rows = lab.study("quickstart", overrides, out=tmp_path / "run").rows
    assert {row["scheme"] for row in rows} == {"base", "focal", "held", "kto-format", "grpo-format"}
    assert [token.trained for token in lab.show_examples("quickstart", overrides)[0].responses["focal"]] == [
        False,
        True,
        False,
    ]
