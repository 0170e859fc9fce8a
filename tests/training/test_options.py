import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from parts import tiny_network
from peft import LoraConfig
from planned import jobs_of, last_wins
from steps import assert_same_gradients, recorded_gradients, train_job
from stock_trl import stock_trainer
from trl import DPOConfig, GRPOConfig, KTOConfig, SFTConfig

import alignment_lab as lab
from alignment_lab.config.library_options import PeftOptions, TrlOptions
from alignment_lab.config.recipe import FORMAT_1_KEYS
from alignment_lab.config.sweeps import load_recipe, load_variants
from alignment_lab.config.training import TrainConfig
from alignment_lab.studies.study import open_study

slow = pytest.mark.slow
SMALLEST = ["data.counterbalance=false", "train.batch_size=2"]
PASSED_ON = [
    *(f"train.options.optim={name}" for name in ("adafactor", "adagrad", "rmsprop", "sgd")),
    "train.options.adam_beta1=0.5",
    "train.options.adam_beta2=0.5",
    "train.options.adam_epsilon=0.01",
    "lora.options.use_rslora=true",
    "lora.options.use_dora=true",
    "lora.options.init_lora_weights=gaussian",
    "lora.options.exclude_modules=[q_proj,layers.0.mlp.up_proj]",
    "lora.options.rank_pattern={layers.1.self_attn.v_proj: 2}",
    "lora.options.alpha_pattern={v_proj: 64}",
]


def field_names(config):
    return {field.name for field in dataclasses.fields(config)}


def test_every_option_has_its_librarys_name_and_every_accepted_one_is_tested():
    of_trl = [field_names(config) for config in (SFTConfig, DPOConfig, KTOConfig, GRPOConfig)]
    assert TrlOptions.model_fields.keys() <= set.intersection(*of_trl)
    assert {*TrlOptions.refused, *TrlOptions.set_elsewhere} <= set.union(*of_trl)
    assert {*PeftOptions.model_fields, *PeftOptions.refused, *PeftOptions.set_elsewhere} <= field_names(
        LoraConfig
    )
    tested = {override.partition("=")[0].rpartition(".")[2] for override in PASSED_ON}
    assert tested == {*TrlOptions.model_fields, *PeftOptions.model_fields}


@pytest.fixture(scope="module")
def default_log(byte_level):
    return train_job(tiny_network(), byte_level, jobs_of(byte_level, ["dpo-mixed"], SMALLEST)[0])[1]


@slow
@pytest.mark.parametrize("override", PASSED_ON)
def test_an_option_has_an_effect_follows_stock_trl_and_resumes(override, default_log, byte_level, tmp_path):
    (job,) = jobs_of(byte_level, ["dpo-mixed"], [*SMALLEST, override])
    _, log, weights = train_job(tiny_network(), byte_level, job, tmp_path / "unbroken")
    with stock_trainer(tiny_network(), byte_level, job) as stock:
        stock.train()
    expected = [entry["rewards/margins"] for entry in stock.state.log_history[:3]]
    assert [entry["rewards/margins"] for entry in log] == pytest.approx(expected, rel=2e-3, abs=1e-4)
    assert log[-1]["rewards/margins"] != pytest.approx(default_log[-1]["rewards/margins"], rel=2e-3)
    assert len(list(tmp_path.glob("unbroken/step-0003/**/*.safetensors"))) == 1

    def interrupt(entry):
        if entry["step"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_job(tiny_network(), byte_level, job, tmp_path / "resumed", on_step=interrupt)
    resumed = train_job(tiny_network(), byte_level, job, tmp_path / "resumed")[2]
    torch.testing.assert_close(resumed, weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.options.packing=true", "train.options: packing is refused, because it would change which"),
        ("train.options.neftune_noise_alpha=5", "draws random numbers"),
        ("train.options.learning_rate=0.1", "Set train.learning_rate instead"),
        ("train.options.adam_beta=0.5", "not among the options .* adam_beta1"),
        ("train.options={optim: sgd, adam_beta1: 0.5}", "adam_beta1 has no effect on the optimiser sgd"),
        ("lora.options.lora_dropout=0.1", "lora.options: lora_dropout is refused"),
        ("lora.options.init_lora_weights=pissa", "init_lora_weights is 'pissa'"),
        ("lora.options.rank_pattern={'(': 4}", "not a regular expression"),
        ("train.grpo.num_generations=1", "train.grpo.num_generations is 1"),
        ("train.kto={desirable_weight: 0, undesirable_weight: 0}", "nothing is learnt"),
    ],
)
def test_an_option_that_would_break_exactness_or_do_nothing_is_refused(override, message):
    with pytest.raises(lab.LabError, match=message):
        load_recipe("quickstart", [override])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lora.layers_to_transform=[1,2]"], "layer 2 has no module .* from 0 to 1"),
        (["lora.layers_to_transform=7"], "lora block does not fit"),
        (["lora.options.exclude_modules=norm"], "'norm' is no target module"),
        (["lora.target_modules=q_proj", "lora.options.rank_pattern={v_proj: 2}"], "applies to no adapted"),
    ],
)
def test_the_dry_run_finds_lora_options_that_do_not_fit_the_model(overrides, message, small, tmp_path):
    plan = lab.dry_run("quickstart", [*small, "schemes=sft-format", *overrides], out=tmp_path)
    with pytest.raises(lab.LabError, match=message):
        raise lab.LabError(*plan.problems)


@slow
@pytest.mark.parametrize(("family", "layer", "modules"), [("llama", ".layers.1.", 7), ("gpt2", ".h.1.", 4)])
def test_only_the_chosen_layers_get_an_adapter(family, layer, modules, byte_level):
    (job,) = jobs_of(byte_level, ["sft-mixed"], [*SMALLEST, "lora.layers_to_transform=1"])
    weights = train_job(tiny_network(family), byte_level, job)[2]
    assert len(weights) == 2 * modules
    assert all(layer in name and weight.any() for name, weight in weights.items())


@slow
@pytest.mark.parametrize(
    "override",
    ["train.sft.label_smoothing=0.3", "train.lr_scheduler_type=cosine", "train.sft.lr_scheduler_type=linear"],
)
def test_label_smoothing_and_the_schedules_equal_stock_trl(override, byte_level):
    overrides = [override, "train.options.optim=sgd", "train.max_steps=4", *SMALLEST]
    (job,) = jobs_of(byte_level, ["sft-mixed"], overrides)
    gradients, log, _ = train_job(tiny_network(), byte_level, job)
    with stock_trainer(tiny_network(), byte_level, job) as stock, recorded_gradients() as expected:
        stock.train()
    assert_same_gradients(gradients, expected)
    for key in ("loss", "learning_rate"):
        assert [entry[key] for entry in log] == pytest.approx(
            [entry[key] for entry in stock.state.log_history[:4]], rel=1e-4
        )


def test_a_schedule_falls_after_the_warm_up_and_wastes_no_step():
    train = TrainConfig(max_steps=5, warmup_steps=2, lr_scheduler_type="linear")
    assert [train.rate_factor(step) for step in range(1, 6)] == [0.5, 1, 0.75, 0.5, 0.25]


def test_label_smoothing_is_refused_with_a_loss_that_ignores_it(byte_level, tmp_path):
    path = tmp_path / "dft.yaml"
    path.write_text(
        "objective: sft\nresponse: {format: direct, letter: right}\nspans: letter\nloss: {loss_type: dft}"
    )
    with pytest.raises(lab.LabError, match="label_smoothing has no effect on the loss dft"):
        jobs_of(byte_level, [path], ["train.sft.label_smoothing=0.1"])


def test_lists_of_layers_are_no_sweep_but_lists_of_option_values_are():
    overrides = ["lora.layers_to_transform=[0,1]", "lora.options.use_rslora=[true,false]"]
    assert [each.values for each in load_variants("quickstart", overrides)] == [
        {"lora.options.use_rslora": value} for value in (True, False)
    ]


def test_a_later_key_gives_a_run_directory_of_its_own_only_when_it_is_overridden():
    def folder(*overrides):
        return open_study("quickstart", overrides, None).run.path.name

    assert (
        folder("lora.r=4") == folder("lora.r=4", "train.lr_scheduler_type=constant") == "quickstart-0b7e18"
    )  # as in 0.1.0
    later = ["train.lr_scheduler_type=cosine", "train.kto.beta=0.1", "train.grpo.beta=[0,1]", *PASSED_ON]
    assert len({folder(), *map(folder, later)}) == len(later) + 1


@slow
def test_a_stored_run_refuses_each_later_key_that_would_have_changed_it(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/format-1", tmp_path / "stored"))
    later = ["train.lr_scheduler_type=cosine", "train.sft.label_smoothing=0.1", "lora.layers_to_transform=0"]
    for override in [*later, "train.options.optim=sgd", "lora.options.rank_pattern={v_proj: 2}"]:
        key = override.partition("=")[0]
        assert key not in FORMAT_1_KEYS
        with pytest.raises(lab.LabError, match=f"trained with other settings:\n  {key}: was"):
            lab.train("study/recipe.yaml", [override], scheme="sft-format", out="study")
    added = lab.train("study/recipe.yaml", ["train.kto.beta=0.3"], scheme="kto-format", out="study")
    assert added[-1].training["train.kto.beta"] == 0.3


@slow
def test_an_anchors_questions_are_never_scored_and_must_not_change(small, tmp_path):
    rows = [{"question": f"What is {n} + 1?", "choices": ["0", f"{n + 1}"]} for n in range(30)]
    scored, held, scheme = (tmp_path / name for name in ("sums.jsonl", "unlabelled.jsonl", "held.yaml"))
    scored.write_text("\n".join(json.dumps(row | {"answer": "B"}) for row in rows))
    held.write_text("\n".join(map(json.dumps, rows[:20])))
    keys = "objective: sft\nresponse: {format: direct, letter: right}\nspans: letter\nanchor: 1\n"
    scheme.write_text(f"{keys}anchor_task: {held}")
    overrides = [f"schemes={scheme}", f"eval.tasks={scored}", "eval.limit=30", "eval.base_shots=0"]
    overrides = last_wins([*small, *overrides, "train.max_steps=2", "eval.checkpoint_limit=0"])
    results = lab.study("quickstart", overrides, out=tmp_path / "run")
    assert [row["n"] for row in results.rows] == [30 - 16] * 2  # two steps reach 16 of the 20

    held.write_text("\n".join(map(json.dumps, rows[:21])))
    with pytest.raises(lab.LabError, match=r"anchor questions of .*unlabelled.jsonl: was"):
        lab.train("quickstart", last_wins([*overrides, "seeds=1"]), scheme="held", out=tmp_path / "run")
