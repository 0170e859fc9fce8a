from itertools import combinations
from math import log
from pathlib import Path

import numpy as np
import pytest
import remedies
import run_remedies
import torch
from made_up import world
from parts import REAL_DATA, needs_real_data, plain_logprobs
from peft import PeftModel
from remedies import Arm, Experiment, Trial
from scorers import on_cpu
from small_data import write_data
from stock_fine_tunes import FINE_TUNES, Row, Training, response_logprobs, train, trainer_for
from torch.nn import functional
from transformers import AutoModelForCausalLM

import alignment_lab as lab

pytestmark = pytest.mark.filterwarnings("ignore:`label_smoothing_factor` is deprecated")
PAIR = Row("Open it.\n", ("Please do.", "No!"))


@needs_real_data
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("sft-dolly", (60, 110)), ("dpo-politeness", (60, 120)), ("sft-commonsense", (200, 400))],
)
def test_the_splits_are_as_large_as_the_design_says_and_share_no_prompt(name, sizes):
    splits = FINE_TUNES[name].splits(REAL_DATA)
    assert (len(splits.validation), len(splits.test)) == sizes and len(splits.train) >= 32 * 8
    for one, other in combinations([splits.train, splits.validation, splits.test], 2):
        assert not {row.prompt for row in one} & {row.prompt for row in other}


def test_each_fine_tunes_loss_is_the_one_worked_by_hand():
    tuned, base = [np.array([-1.0, -2.0]), np.array([-9.0])], [np.array([-4.0, -4.0]), np.array([-4.0])]
    assert FINE_TUNES["sft-dolly"].loss(tuned, base) == 1.5
    assert FINE_TUNES["dpo-politeness"].loss(tuned, base) == pytest.approx(log(1 + np.exp(-0.1 * (5 + 5))))
    assert FINE_TUNES["dpo-politeness"].loss(base, base) == pytest.approx(log(2))
    assert [FINE_TUNES["sft-commonsense"].loss(each, base) for each in (tuned, base)] == [0, 1]


def test_the_hardest_setting_that_learns_nearly_as_well_as_the_best_is_chosen():
    def choice(*gains):
        trials = [
            Trial(steps=8, learning_rate=rate, gains=[gain - 0.2, gain + 0.2] * 50)
            for rate, gain in zip((1, 2), gains, strict=True)
        ]
        return getattr(remedies.chosen(trials), "learning_rate", None)

    assert [choice(1, 0.95), choice(1, 0.85), choice(0.01, 0.5), choice(0.01, -1)] == [2, 1, 2, None]


def test_planted_remedies_get_their_share_of_the_gain_and_their_verdict():
    logits, answers = world(500)

    def arm(gain, sharpness, **more):
        losses = 3 - gain * np.linspace(0.5, 1.5, 40)
        return Arm(losses=losses.tolist(), letter_logprobs=(sharpness * logits).tolist(), **more)

    arms = {
        "none": arm(1, 3),
        "guard": arm(0.95, 1),
        "undo": arm(1, 3, temperature=3),
        "labelled": arm(1, 3, temperature=3, labels=200),
        "half": arm(0.5, 1),
    }
    about = {"model": "m", "precision": "fp32", "loss_name": "Loss", "trials": [], "ids": []}
    found = remedies.outcomes(Experiment(**about, answers=answers.tolist(), base=arm(0, 1), arms=arms))
    assert [each.kept.value for each in found.values()] == pytest.approx([1, 0.95, 1, 1, 0.5])
    verdicts = [each.verdict(found["none"]) for each in found.values()]
    assert verdicts == ["", "met and shown", "met and shown", "", ""]
    assert found["undo"].verdict(found["guard"]) == "nothing to remedy"
    assert found["none"].changes["overconfidence"].low > 0.1
    assert found["undo"].changes["overconfidence"].value == pytest.approx(0, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft-dolly", "dpo-politeness"])
def test_label_smoothing_trains_on_the_smoothed_loss(name, tiny_model, byte_level, tmp_path):
    training = Training(1, 0.01, "label smoothing")
    trainer = trainer_for(FINE_TUNES[name], [PAIR] * 8, training, on_cpu(tiny_model), tmp_path)
    for weight in (each for each in trainer.model.parameters() if each.requires_grad):
        weight.data.normal_(0, 0.3)
    trainer.model.get_output_embeddings().weight.data *= 20  # or no adapter would move the margin much
    start = len(byte_level.encode(PAIR.prompt))

    def logprobs(network, response):
        ids = byte_level.encode(PAIR.prompt + response + byte_level.eos_token)
        return plain_logprobs(network, ids)[start - 1 : -1], torch.tensor(ids[start:])

    if name == "sft-dolly":
        expected = functional.cross_entropy(*logprobs(trainer.model, PAIR.responses[0]), label_smoothing=0.1)
    else:
        base = AutoModelForCausalLM.from_pretrained(tiny_model)
        base.get_output_embeddings().weight.data *= 20
        tuned, before = (
            torch.stack([-functional.nll_loss(*logprobs(each, r), reduction="sum") for r in PAIR.responses])
            for each in (trainer.model, base)
        )
        margin = 0.1 * ((tuned - before)[0] - (tuned - before)[1])
        assert abs(margin) > 0.05
        expected = functional.binary_cross_entropy_with_logits(margin, torch.tensor(0.9).double())
    assert trainer.train().training_loss == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.slow
def test_training_counts_its_tokens_and_the_responses_score_as_in_a_plain_forward(
    tiny_model, byte_level, tmp_path
):
    base = on_cpu(tiny_model)
    tokens = train(trainer_for(FINE_TUNES["sft-dolly"], [PAIR] * 8, Training(3, 0.01), base, tmp_path))
    assert tokens == 2 * 3 * 8 * len(
        byte_level.encode(PAIR.prompt + PAIR.responses[0] + byte_level.eos_token)
    )
    network = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), tmp_path)
    rows = [PAIR, Row("Why?\n", ("So.",)), PAIR]
    for row, found in zip(rows, response_logprobs(base, tmp_path, 1.0, rows), strict=True):
        for response, ours in zip(row.responses, found, strict=True):
            ids, start = byte_level.encode(row.prompt + response), len(byte_level.encode(row.prompt))
            plain = plain_logprobs(network, ids)[np.arange(start - 1, len(ids) - 1), ids[start:]]
            np.testing.assert_allclose(ours, plain, atol=1e-4)


@pytest.mark.slow
def test_a_whole_comparison_stores_what_calibrate_found_and_no_text(
    tiny_model, in_tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(run_remedies, "STEPS", (3,))
    monkeypatch.setattr(run_remedies, "LEARNING_RATES", (1e-9, 0.01))
    data = write_data(Path("data"))
    arguments = [
        str(data),
        "--only",
        "sft-dolly",
        "--model",
        str(tiny_model),
        "--precision",
        "fp32",
        "--store",
    ]
    run_remedies.main(arguments)
    stored = (run_remedies.RESULTS / "sft-dolly.json").read_text()
    experiment = Experiment.model_validate_json(stored)
    arms = experiment.arms
    assert "?" not in stored and "Yes" not in stored
    assert remedies.chosen(experiment.trials).learning_rate == 0.01
    assert len({str(each.letter_logprobs) for each in (experiment.base, *arms.values())}) == 5
    assert (
        np.mean(arms["none"].losses)
        < np.mean(arms["half the adapter"].losses)
        < np.mean(experiment.base.losses)
    )
    assert arms["guard"].tokens > arms["none"].tokens
    costs = [remedies.cost(arms[name], arms["none"]) for name in ("undo", "labelled temperature")]
    assert costs == ["24 prompts", "12 prompts, 12 labels"]
    (fitted,) = run_remedies.RUNS.rglob("calibration/fitted")
    rows = {row["method"]: row for row in lab.refit(fitted).rows}
    for name, method in {"undo": "undo", "labelled temperature": "temperature"}.items():
        confidence = arms[name].scores(experiment.answers).confidence.mean()
        assert confidence == pytest.approx(rows[method]["confidence"], abs=1e-4)
    assert "| half the adapter |" in capsys.readouterr().out and any(run_remedies.RUNS.rglob("remedies.png"))
