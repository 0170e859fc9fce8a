"""`eval --adapter-scale 0,0.5,1`."""

import json
from pathlib import Path

import pytest
from parts import plain_scores, tiny_network
from peft.helpers import rescale_adapter_scale
from scorers import trained
from transformers import LlamaForCausalLM
from user_files import quiz

import alignment_lab as lab
from alignment_lab.eval.adapter_scales import scaled_sources
from alignment_lab.models.local import LocalScorer
from alignment_lab.report.scales import scale_panels
from alignment_lab.runs.run import Run
from alignment_lab.tracking.points import result_points

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]


@pytest.fixture
def adapted():
    module = trained(tiny_network())
    module.save_pretrained("tuned")
    return module


def test_each_scale_equals_pefts_on_one_load_and_is_paired_with_the_base(
    adapted, tiny_model, byte_level, monkeypatch
):
    loads, load = [], LlamaForCausalLM.from_pretrained
    monkeypatch.setattr(
        LlamaForCausalLM, "from_pretrained", lambda *given, **more: loads.append(1) or load(*given, **more)
    )
    options = {"adapter": "tuned", "adapter_scale": "1,0,0.5", "out": "run", "samples": "samples.jsonl"}
    results = lab.evaluate(tiny_model, quiz(), **options)
    assert len(loads) == 1
    assert [row["variant"]["adapter_scale"] for row in results.rows] == [0, 0.5, 1]
    for sample in map(json.loads, Path("samples.jsonl").read_text().splitlines()[::5]):
        with rescale_adapter_scale(adapted, sample["adapter_scale"]):
            expected = plain_scores(adapted, byte_level, sample["prompt"], 3)[1]
        assert sample["letter_logprobs"] == pytest.approx(expected, abs=1e-4)
    assert "figures/quiz-paren-plain-scale.png" in results.report.read_text()
    curve = scale_panels(results.analysis.groups)[1].data
    assert curve[["scale", "value"]].to_numpy().tolist() == [
        [row["variant"]["adapter_scale"], row["nll"]] for row in results.rows
    ]
    base, *scaled = results.rows
    changes = lab.compare("run").rows
    assert [each["nll_change"] for each in changes] == pytest.approx(
        [row["nll"] - base["nll"] for row in scaled]
    )


def test_the_base_and_the_whole_adapter_are_not_scored_again(adapted, tiny_model, monkeypatch):
    before = [lab.evaluate(tiny_model, quiz(), adapter=each, out="run").rows[0] for each in (None, "tuned")]
    monkeypatch.delattr(LocalScorer, "score")
    rows = lab.evaluate(tiny_model, "quiz.csv", adapter="tuned", adapter_scale=[0, 1], out="run").rows
    assert [row["nll"] for row in rows] == [row["nll"] for row in before]


@pytest.mark.parametrize(("given", "scales"), [(None, [1]), (0, [0]), ("1, 0.5", [0.5, 1]), ((0, 2), [0, 2])])
def test_the_keyword_takes_numbers_or_text(given, scales):
    sources = scaled_sources("model", {"adapter": "tuned", "adapter_scale": given}, "eval")
    assert [source.scale for source in sources] == scales


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("0.5,0.50", "listed twice"),
        ("0,half", "valid number"),
        ("", "at least 1"),
        ("1,-1", "-1"),
        ("nan", "finite"),
    ],
)
def test_a_mistake_in_the_scales_is_named(given, message):
    with pytest.raises(lab.LabError, match=message):
        scaled_sources("model", {"adapter": "tuned", "adapter_scale": given}, "eval")


def test_each_scale_of_a_calibration_is_logged_under_its_own_name_and_can_be_exported(adapted, tiny_model):
    options = {"adapter": "tuned", "adapter_scale": "0,0.5,1", "methods": "constant", "out": "run"}
    rows = [row for row in lab.calibrate(tiny_model, quiz(), **options).rows if row["method"] == "constant"]
    run = Run(Path("run"))
    logged = {point.series: point.values["nll"] for point in result_points(run, run.stored_rows()[0].model)}
    for row in rows:
        assert (
            logged[f"final/quiz/0shot-paren-plain/constant-scale{row['variant']['adapter_scale']}"]
            == row["nll"]
        )
    assert len({row["nll"] for row in rows}) == 3
    assert (
        lab.export(tiny_model, Path("run", rows[0]["calibrator"]), "exported", adapter="tuned").temperature
        == 2.5
    )
