import json
import math
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from parts import plain_logprobs
from planned import jobs_of, last_wins
from safetensors.torch import load_file
from stand_ins import byte_level_tokenizer
from steps import answering_model, assert_same_gradients, recorded_gradients, run_in_two_processes, train_job
from stock_trl import stock_trainer

import alignment_lab as lab
from alignment_lab import distributed
from alignment_lab.training import trl_patch
from alignment_lab.training.sampling import sample
from alignment_lab.training.schemes import load_schemes

pytestmark = pytest.mark.slow

NEW_SCHEMES = [
    f"{objective}-{part}" for objective in ("kto", "grpo") for part in ("format", "choice", "mixed")
]
# Adam would magnify the rounding in gradients near zero, and clipping would hide a wrong scale.
PLAIN_STEPS = ["train.options.optim=sgd", "train.max_grad_norm=0", "train.learning_rate=0.2"]
# Counterbalancing would cancel the gradients of this model's letters, and small groups may earn no reward.
PLAIN_STEPS += ["data.counterbalance=false", "data.questions=24", "train.grpo.num_generations=24"]


@pytest.fixture
def samples(monkeypatch):
    """The samples of each step that is trained from now on."""
    drawn = []

    def keep(*args, **kwargs):
        drawn.append(sample(*args, **kwargs))
        return drawn[-1]

    monkeypatch.setattr(trl_patch, "sample", keep)
    return drawn


def anchored(tokenizer, name, folder, overrides=()):
    path = folder / f"{name}-held.yaml"
    path.write_text(
        json.dumps(load_schemes([name])[name].definition() | {"anchor": 3, "anchor_task": "embedded"})
    )
    return jobs_of(tokenizer, [path], [*PLAIN_STEPS, *overrides])[0]


@pytest.mark.parametrize(
    ("name", "overrides", "family"),
    [
        *((name, [], "llama") for name in NEW_SCHEMES),
        ("kto-mixed", ["train.kto.desirable_weight=3", "train.kto.undesirable_weight=0.1"], "mistral"),
        ("kto-choice", ["train.kto.loss_type=apo_zero_unpaired"], "llama"),
        ("grpo-mixed", ["train.grpo={beta: 0.5, temperature: 1.3}"], "mistral"),
        ("grpo-choice", ["train.grpo.scale_rewards=none"], "llama"),
    ],
)
def test_losses_gradients_and_metrics_equal_stock_trl_step_by_step(
    name, overrides, family, byte_level, samples
):
    (job,) = jobs_of(byte_level, [name], [*PLAIN_STEPS, *overrides])
    assert len({len(row.prompt) for row in job.rows[:8]}) > 1  # so stock TRL pads
    gradients, log, _ = train_job(answering_model(byte_level, family), byte_level, job)
    with (
        stock_trainer(answering_model(byte_level, family), byte_level, job) as stock,
        recorded_gradients() as expected,
    ):
        stock.replay = iter(samples).__next__
        stock.train()
    assert_same_gradients(gradients, expected)
    for ours, theirs in zip(log, stock.state.log_history, strict=False):
        shared = ours.keys() & theirs.keys()
        assert {"loss", "entropy", "kl" if "kto" in name else "frac_reward_zero_std"} <= shared
        assert {key: ours[key] for key in shared} == pytest.approx(
            {key: theirs[key] for key in shared}, abs=2e-4, rel=2e-4
        )


def test_ktos_mismatched_responses_are_those_of_the_previous_example(byte_level):
    (job,) = jobs_of(byte_level, ["kto-mixed"])
    rows = [row for example in job.rows[:3] for row in example.trl_rows()]
    assert [row["label"] for row in rows] == [True, False] * 3
    assert [row["KL_completion_ids"] for row in rows] == [
        rows[i]["completion_ids"] for i in (2, 3, 0, 1, 2, 3)
    ]


@pytest.mark.parametrize("name", ["kto-mixed", "grpo-mixed"])
def test_neither_accumulation_nor_the_token_budget_changes_a_step(name, byte_level, tmp_path):
    runs = []
    for parts, budget in ((1, 2048), (8, 2048), (2, 200)):
        job = anchored(
            byte_level,
            name,
            tmp_path,
            [f"train.accumulation_steps={parts}", "train.kto.undesirable_weight=0.1"],
        )
        runs.append(train_job(answering_model(byte_level), byte_level, job, budget=budget))
    assert name.startswith("grpo") or runs[0][1][-1]["kl"] > 0  # KTO's reference point is in use
    for gradients, log, _ in runs[1:]:
        assert_same_gradients(gradients, runs[0][0])
        assert log[-1]["anchor_kl"] == pytest.approx(runs[0][1][-1]["anchor_kl"], abs=1e-5)


def gradients_of_anchored_schemes(folder):
    tokenizer, overrides = (
        byte_level_tokenizer(),
        ["train.accumulation_steps=2", "train.kto.undesirable_weight=0.1"],
    )
    folder.mkdir()
    jobs = [anchored(tokenizer, name, folder, overrides) for name in ("kto-mixed", "grpo-mixed")]
    return [each for job in jobs for each in train_job(answering_model(tokenizer), tokenizer, job)[0]]


def test_two_processes_give_the_gradients_of_one(tmp_path):
    run_in_two_processes(__file__, tmp_path)
    expected = gradients_of_anchored_schemes(tmp_path / "alone")
    for rank in (0, 1):
        assert_same_gradients(torch.load(tmp_path / f"{rank}.pt"), expected)


@pytest.mark.parametrize("name", ["sft-choice", "dpo-choice", "kto-choice", "grpo-choice"])
def test_an_anchor_on_other_questions_adds_their_kl_for_every_objective(name, byte_level, tmp_path):
    job, base = anchored(byte_level, name, tmp_path), answering_model(byte_level)
    free = replace(job, scheme=job.scheme.model_copy(update={"anchor": 0.0}))
    (_, held, _), log, _ = train_job(answering_model(byte_level), byte_level, job, tmp_path / "held")
    (_, unheld, _), *_ = train_job(answering_model(byte_level), byte_level, free)

    with stock_trainer(answering_model(byte_level), byte_level, job) as stock:
        stock.model.load_adapter(tmp_path / "held/step-0001", "default", is_trainable=True)
        kl = 0
        for question in job.anchor_questions[8:16]:
            options = "".join(
                f"({letter}) {text}\n" for letter, text in zip("ABCD", question.options, strict=True)
            )
            header = f"The following are multiple choice questions (with answers) about {question.subject}."
            ids = byte_level.encode(f"{header}\n\nQuestion: {question.text}\n{options}Answer: (")
            start, tuned = plain_logprobs(base, ids)[-1], stock.model(torch.tensor([ids])).logits[0, -1]
            kl = kl + (start.exp() * (start - tuned.log_softmax(-1))).sum() / 8
        penalty = torch.autograd.grad(
            3 * kl, [each for each in stock.model.parameters() if each.requires_grad]
        )
    assert log[1]["anchor_kl"] == pytest.approx(kl.item(), abs=1e-6, rel=1e-3)
    assert_same_gradients([held - unheld], [torch.cat([each.flatten() for each in penalty])], 2e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_each_draw_picks_the_token_that_a_plain_forward_pass_gives_it(family, byte_level):
    model, eos = answering_model(byte_level, family), byte_level.eos_token_id
    prompts = [(5, 6, 7, 8)] * 30 + [(5, 6, 9)] * 30
    draws = np.random.default_rng(0).random((60, 3))
    expected = []
    for prompt, row in zip(prompts, draws, strict=True):
        expected.append([])
        for draw in row:
            probs = (plain_logprobs(model, [*prompt, *expected[-1]])[-1] / 1.2).softmax(-1)
            expected[-1].append(int((probs.cumsum(0) <= draw).sum()))
            if expected[-1][-1] == eos:
                break
    assert {len(each) for each in expected} == {1, 2, 3}
    assert sample(model, prompts, draws, temperature=1.2, stop_tokens=[eos], budget=8) == expected


def test_the_log_has_the_share_of_groups_with_equal_rewards_and_steps_draw_afresh(byte_level, samples):
    overrides = ["data.questions=2", "train.learning_rate=1e-9", "train.grpo.num_generations=4"]
    (job,) = jobs_of(byte_level, ["grpo-format"], overrides)
    _, log, _ = train_job(answering_model(byte_level), byte_level, job)
    rewards = (np.array(samples) == byte_level.encode(" (")[0]).reshape(3, 8, 4)
    assert [entry["reward"] for entry in log] == pytest.approx(rewards.mean(axis=(1, 2)))
    assert [entry["frac_reward_zero_std"] for entry in log] == pytest.approx(
        (rewards.std(axis=2) == 0).mean(axis=1)
    )
    assert sorted(samples[0]) != sorted(samples[1])


def test_grpo_stops_on_its_share_of_unrewarded_samples(byte_level):
    (job,) = jobs_of(
        byte_level, ["grpo-format"], ["train.max_steps=40", "train.stop_loss=0.5", "train.learning_rate=0.05"]
    )
    _, log, _ = train_job(answering_model(byte_level), byte_level, job)
    assert 1 < len(log) < 40
    assert log[-1]["reward"] > 0.5 >= max(entry["reward"] for entry in log[:-1])


def test_a_training_in_which_no_group_had_unequal_rewards_says_so(byte_level, capsys):
    model = answering_model(byte_level)
    model.lm_head.weight.data[byte_level.encode(" (")[0], 0] = -9
    train_job(model, byte_level, jobs_of(byte_level, ["grpo-format"])[0])
    assert "the rewards taught nothing" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "key", "value"), [("kto-mixed", "loss", 0.5), ("grpo-mixed", "kl", 0)])
def test_the_reference_is_the_adapter_that_a_scheme_starts_from(name, key, value, byte_level, tmp_path):
    parent, job = jobs_of(byte_level, ["sft-mixed", name], ["train.grpo.beta=1", "train.learning_rate=0.05"])
    train_job(answering_model(byte_level), byte_level, parent, tmp_path)
    _, log, _ = train_job(answering_model(byte_level), byte_level, job, start=tmp_path / "step-0003")
    assert log[0][key] == pytest.approx(value, abs=1e-5)
    assert not math.isclose(log[-1][key], value, abs_tol=1e-4)


KILLED_AT_STEP_4 = """
import os, signal, sys
import alignment_lab as lab
sys.addaudithook(lambda event, args: event == "os.rename" and str(args[1]).endswith("step-0004")
                 and os.kill(os.getpid(), signal.SIGKILL))
lab.train("quickstart", sys.argv[2:], scheme="grpo-mixed", out=sys.argv[1])
"""


def test_a_killed_grpo_run_resumes_to_the_same_adapter(small, byte_level, tmp_path):
    for part in (answering_model(byte_level), byte_level):
        part.save_pretrained(tmp_path / "model")
    overrides = [f"model.name={tmp_path / 'model'}", "train.max_steps=6", "train.accumulation_steps=2"]
    overrides = last_wins([*small, *overrides, "train.lr_scheduler_type=cosine", "train.warmup_steps=1"])
    done = subprocess.run(
        [sys.executable, "-c", KILLED_AT_STEP_4, tmp_path / "killed", *overrides], capture_output=True
    )
    assert done.returncode == -signal.SIGKILL, done.stderr
    with recorded_gradients() as redone:
        resumed = lab.train("quickstart", overrides, scheme="grpo-mixed", out=tmp_path / "killed")[-1].adapter
    unbroken = lab.train("quickstart", overrides, scheme="grpo-mixed", out=tmp_path / "unbroken")[-1].adapter
    assert len(redone) == 4
    weights = [load_file(folder / "adapter_model.safetensors") for folder in (resumed, unbroken)]
    assert all(each.any() for each in weights[0].values())
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert (resumed.parent / "training.json").read_text() == (unbroken.parent / "training.json").read_text()


def test_show_marks_what_is_trained_or_sampled(small):
    (example,) = lab.show_examples("quickstart", [*small, f"schemes={','.join(NEW_SCHEMES)}"])
    shown = {
        name: "".join(f"[{token.text}]" if token.trained else token.text for token in tokens)
        for name, tokens in example.responses.items()
    }
    letter = example.responses["kto-format desirable"][1].text
    assert shown["kto-choice desirable"] == f"[ (][{letter}][)]" != shown["kto-choice undesirable"]
    assert [shown[f"{name} rewarded"] for name in NEW_SCHEMES[3:]] == [
        "[ (]",
        f" ([{letter}]",
        f"[ (][{letter}]",
    ]


def test_data_files_hold_the_sides_of_the_dpo_pair_and_the_rewarded_text(tmp_path):
    overrides = ["schemes=dpo-mixed,kto-mixed,grpo-choice", "data.questions=2"]
    paths = lab.generate_data("quickstart", overrides, out=tmp_path)
    dpo, kto, grpo = ([json.loads(line) for line in path.read_text().splitlines()] for path in paths)
    assert kto == [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in dpo
        for side in ("chosen", "rejected")
    ]
    assert grpo == [{"prompt": pair["prompt"], "given": " (", "rewarded": pair["chosen"][2]} for pair in dpo]


def test_a_sweep_of_one_objectives_keys_repeats_only_its_schemes_and_the_dry_run_plans_it(small, tmp_path):
    swept = ["train.kto.beta=[0.1,0.2]", "train.grpo.num_generations=[2,4,6]"]
    plan = lab.dry_run(
        "quickstart", [*small, "schemes=sft-format,kto-format,grpo-format", *swept], out=tmp_path
    )
    assert not plan.problems
    trained = [job for job in plan.jobs if job.steps]
    assert sorted(job.name.partition("-")[0] for job in trained) == ["grpo"] * 3 + ["kto"] * 2 + ["sft"]
    assert all(job.trained_tokens for job in trained)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "objective: grpo\nresponse: {format: wordy, letter: right}\nspans: [lead, letter]",
            "follow each other",
        ),
        (
            "objective: kto\ndesirable: &one {format: direct, letter: right}\nundesirable: *one",
            "are the same",
        ),
        (
            "objective: grpo\nresponse: {format: direct, letter: right}\nspans: letter\nanchor_task: x",
            "no effect",
        ),
    ],
)
def test_a_scheme_that_cannot_work_is_refused(keys, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(keys)
    with pytest.raises(lab.LabError, match=message):
        load_schemes([str(tmp_path / "mine.yaml")])


def test_too_many_samples_in_a_step_are_refused(byte_level):
    with pytest.raises(lab.LabError, match="8,192 samples in a step"):
        jobs_of(byte_level, ["grpo-format"], ["train.batch_size=32", "train.grpo.num_generations=256"])


if __name__ == "__main__":
    distributed.join("cpu")
    out = Path(sys.argv[1])
    torch.save(gradients_of_anchored_schemes(out / str(distributed.rank())), out / f"{distributed.rank()}.pt")
