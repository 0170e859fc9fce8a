import copy
import json
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
import torch
from accelerate import Accelerator
from datasets import load_dataset
from parts import plain_logprobs, tiny_network
from peft import LoraConfig
from planned import jobs_of
from pydantic import ValidationError
from safetensors.torch import load_file
from stock_trl import STOCK, first_batch_gradients, stock_trainer
from tiny_families import tiny_of, windowed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import alignment_lab as lab
from alignment_lab.config.recipe import PAPER_SCHEMES, ModelConfig
from alignment_lab.models.budget import TokenBudget
from alignment_lab.models.loading import Model
from alignment_lab.runs.layout import PROGRESS_FILE
from alignment_lab.training.objectives.dpo import DpoLoss, LossType
from alignment_lab.training.trainers import JobTrainer

pytestmark = pytest.mark.slow


def loss_and_gradients(trainer):
    loss, gradients = first_batch_gradients(trainer)
    return loss, gradients, {name: values[0] for name, values in trainer._metrics["train"].items()}


def assert_matches_stock(name, network, tokenizer, budget=2048):
    (job,) = jobs_of(tokenizer, [name])
    with stock_trainer(copy.deepcopy(network), tokenizer, job) as trainer:
        stock = loss_and_gradients(trainer)
    with trainer_of(network, tokenizer, [job], budget).trl_trainer(job) as trainer:
        loss, gradients, logged = loss_and_gradients(trainer)
    assert loss == pytest.approx(stock[0], abs=1e-5, rel=1e-5)
    largest = max(gradient.abs().max().item() for gradient in stock[1].values())
    assert largest > 1e-6
    torch.testing.assert_close(gradients, stock[1], atol=1e-4 * largest, rtol=0)
    assert logged == pytest.approx(stock[2], abs=1e-4)


def ignore(*_):
    pass


def train_in(folder, trainer, job, on_step=ignore, on_checkpoint=ignore):
    """Return the final adapter's weights, the steps that have a checkpoint, and the log."""
    reached = trainer.train(
        job, label=job.name, folder=folder, start=None, on_step=on_step, on_checkpoint=on_checkpoint
    )
    weights = load_file(folder / f"step-{reached.steps[-1]:04d}/adapter_model.safetensors")
    return weights, reached.steps, reached.log


def trainer_of(network, tokenizer, jobs, budget=2048):
    return JobTrainer(network, tokenizer, TokenBudget(budget), jobs)


def trained(network, tokenizer, job, parent):
    return train_in(Path(tempfile.mkdtemp(dir=parent)), trainer_of(network, tokenizer, [job]), job)


@pytest.mark.parametrize("family", ["llama", "mistral"], ids=["direct path", "the path of GPUs"])
@pytest.mark.parametrize("name", PAPER_SCHEMES)
def test_loss_gradients_and_metrics_equal_stock_trl(name, family, byte_level):
    assert_matches_stock(name, tiny_network(family), byte_level)


@pytest.mark.parametrize("name", ["sft-mixed", "dpo-mixed"])
@pytest.mark.parametrize(
    ("build", "family"), [(tiny_of, "lfm2"), (windowed, "gemma3_text")], ids=["plain rows", "past a window"]
)
def test_other_kinds_of_model_equal_stock_trl_too(build, family, name, byte_level):
    assert_matches_stock(name, build(family), byte_level)


@pytest.mark.parametrize("name", ["sft-mixed", "dpo-mixed"])
def test_a_batch_over_the_token_budget_equals_stock_trl_too(name, byte_level):
    assert_matches_stock(name, tiny_network(), byte_level, budget=40)


@pytest.mark.parametrize("name", ["sft-mixed", "dpo-mixed"])
def test_qlora_after_scoring_equals_stock_trl(name, tiny_model, byte_level, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    network = Model(ModelConfig(name=str(tiny_model), precision="nf4", device="cpu")).module
    packed = network.model.layers[0].mlp.up_proj.weight
    before = packed.data.clone()
    plain_logprobs(network, [5, 6, 7])
    assert (packed.quant_type, packed.dtype) == ("nf4", torch.uint8)
    assert torch.equal(packed.data, before)
    assert_matches_stock(name, network, byte_level)


@pytest.mark.parametrize("budget", [2048, 40])
@pytest.mark.parametrize("name", ["sft-format", "dpo-format"])
def test_an_anchor_adds_the_kl_of_a_plain_forward_to_stock_trls_loss(name, budget, byte_level):
    (job,) = jobs_of(byte_level, [f"{name}-anchored"])
    job = replace(job, scheme=job.scheme.model_copy(update={"anchor": 0.7}))
    base = tiny_network()
    with stock_trainer(tiny_network(), byte_level, job) as stock:
        loss, gradients, _ = loss_and_gradients(stock)
        for row in job.rows[:8]:
            ids = torch.tensor([[*row.prompt, *byte_level.encode(" (")]])
            held, tuned = (
                model(input_ids=ids).logits[0, -1].log_softmax(-1) for model in (base, stock.model)
            )
            kl = 0.7 / 8 * torch.nn.functional.kl_div(tuned, held.detach(), log_target=True, reduction="sum")
            kl.backward()
            loss += kl.item()
    with trainer_of(base, byte_level, [job], budget).trl_trainer(job) as trainer:
        ours = loss_and_gradients(trainer)
    assert ours[2]["anchor_kl"] > 0.01
    assert ours[0] == pytest.approx(loss, rel=1e-4)
    torch.testing.assert_close(ours[1], gradients, atol=1e-4, rtol=1e-3)


PAIR = "objective: dpo\nchosen: {format: direct, letter: right}\nrejected: {format: wordy, letter: wrong}\n"


@pytest.mark.parametrize(
    "text",
    [
        PAIR + "loss: {loss_type: [ipo, sft], loss_weights: [1, 0.5], beta: 0.2}",
        PAIR + "loss: {loss_type: robust, label_smoothing: 0.1, ld_alpha: 0.5}",
        "objective: sft\nresponse: {format: wordy, letter: right}\nspans: [lead, letter]\n"
        "loss: {loss_type: dft}",
    ],
)
def test_a_seventh_scheme_with_trl_loss_options_equals_stock_trl(text, byte_level, tmp_path):
    (tmp_path / "seventh.yaml").write_text(text)
    assert_matches_stock(tmp_path / "seventh.yaml", tiny_network(), byte_level)


@pytest.mark.parametrize("name", ["sft-choice", "dpo-mixed"])
def test_whole_training_follows_stock_trl_step_by_step(name, byte_level, tmp_path):
    (job,) = jobs_of(byte_level, [name], ["data.questions=3"])  # so the second step begins a new epoch
    with stock_trainer(tiny_network(), byte_level, job) as stock:
        stock.train()
    *_, logs = trained(tiny_network(), byte_level, job, tmp_path)
    for key in ("loss", "grad_norm"):
        expected = [entry[key] for entry in stock.state.log_history[:3]]
        assert [entry[key] for entry in logs] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", ["sft-mixed", "dpo-choice", "sft-format-anchored", "dpo-format-anchored"])
def test_accumulation_does_not_change_the_gradient(name, byte_level, tmp_path):
    metrics = []
    for parts in (1, 4):
        (job,) = jobs_of(byte_level, [name], [f"train.accumulation_steps={parts}"])
        *_, logs = trained(tiny_network(), byte_level, job, tmp_path)
        metrics.append([entry[key] for entry in logs for key in ("loss", "grad_norm")])
    assert metrics[0] == pytest.approx(metrics[1], rel=1e-3)


def test_the_first_dpo_loss_is_ln_2_even_for_a_model_with_dropout(byte_level, tmp_path):
    (job,) = jobs_of(byte_level, ["dpo-choice"])
    for network in (tiny_network("gpt2"), tiny_network(attention_dropout=0.5)):
        *_, logs = trained(network, byte_level, job, tmp_path)
        assert logs[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_the_reference_is_computed_once_for_all_variants_and_only_as_far_as_training_goes(
    byte_level, tmp_path
):
    jobs = jobs_of(
        byte_level, PAPER_SCHEMES[3:], ["train.max_steps=200", "data.questions=400", "train.stop_loss=9"]
    )
    network, without_gradient = tiny_network(), []
    network.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: without_gradient.append(0 if torch.is_grad_enabled() else inputs[0].numel())
    )
    totals = []
    trainer = trainer_of(network, byte_level, jobs)
    for job in jobs:
        train_in(tmp_path / job.name, trainer, job)
        totals.append(sum(without_gradient))
    assert 0 < totals[0] == totals[2] < 40 * len(jobs[0].rows[0].prompt)


def test_the_order_of_schemes_changes_nothing_and_the_base_is_left_as_it_was(byte_level, tmp_path):
    network = tiny_network()
    before = copy.deepcopy(network.state_dict())
    adapters = []
    for names in (["sft-choice", "dpo-format", "dpo-choice"], ["dpo-choice", "dpo-format", "sft-choice"]):
        jobs = jobs_of(byte_level, names)
        trainer = trainer_of(network, byte_level, jobs)
        adapters.append({job.name: train_in(tmp_path / names[0] / job.name, trainer, job)[0] for job in jobs})
    torch.testing.assert_close(adapters[0], adapters[1], atol=0, rtol=0)
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert "forward" not in vars(network)
    assert not network.training


def test_checkpoints_are_densest_at_the_start_and_the_first_step_already_learns(byte_level, tmp_path):
    (job,) = jobs_of(byte_level, ["sft-format"], ["train.max_steps=11", "train.warmup_steps=4"])
    _, steps, logs = trained(tiny_network(), byte_level, job, tmp_path)
    assert steps == [1, 2, 4, 8, 11]
    assert [entry["learning_rate"] for entry in logs[:5]] == pytest.approx(
        [0.0025, 0.005, 0.0075, 0.01, 0.01]
    )
    first = load_file(next(tmp_path.glob("*/step-0001/adapter_model.safetensors")))
    assert all(weight.any() for weight in first.values())


def test_training_stops_at_the_first_step_whose_loss_is_met(byte_level, tmp_path):
    (job,) = jobs_of(byte_level, ["sft-format"], ["train.max_steps=30", "train.sft.stop_loss=4"])
    _, steps, logs = trained(tiny_network(), byte_level, job, tmp_path)
    assert 1 < steps[-1] == len(logs) < 30
    assert logs[-1]["loss"] < 4 <= min(entry["loss"] for entry in logs[:-1])


def test_a_nan_stops_the_run_and_saves_nothing(byte_level, tmp_path):
    (job,) = jobs_of(byte_level, ["sft-format"])
    network = tiny_network()
    network.lm_head.weight.data[7] = torch.nan
    with pytest.raises(lab.LabError, match="not finite at step 1"):
        trained(network, byte_level, job, tmp_path)
    assert not list(tmp_path.glob("*/*"))


def test_a_half_precision_model_trains(byte_level, tmp_path):
    (job,) = jobs_of(byte_level, ["dpo-format"])
    *_, logs = trained(tiny_network().bfloat16(), byte_level, job, tmp_path)
    assert logs[0]["loss"] == pytest.approx(math.log(2), abs=0.03)
    assert logs[-1]["loss"] < 0.5


def test_modules_that_the_model_lacks_are_named(byte_level, tmp_path):
    (job,) = jobs_of(byte_level, ["sft-format"], ["lora.target_modules=q_proj,v_prj"])
    with pytest.raises(lab.LabError, match="Did you mean 'v_proj'"):
        trained(tiny_network(), byte_level, job, tmp_path)


@pytest.mark.parametrize("style", ["plain", "chat"])
@pytest.mark.parametrize(
    ("name", "trainer", "config"),
    [("sft-mixed", SFTTrainer, SFTConfig), ("dpo-mixed", DPOTrainer, DPOConfig)],
)
def test_stock_trl_and_datasets_take_the_data_files_as_they_are(
    name, trainer, config, style, byte_level, tmp_path, monkeypatch
):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setenv("CI", "true")  # TRL then sends no telemetry
    (path,) = lab.generate_data(
        "quickstart", [f"schemes={name}", f"style={style}", "data.questions=2"], out=tmp_path
    )
    rows = load_dataset("json", data_files=str(path), split="train", cache_dir=str(tmp_path))
    assert rows[0] == json.loads(path.read_text().splitlines()[0])
    arguments = config(tmp_path, max_steps=1, logging_steps=1, save_strategy="no", **STOCK)
    parts = {
        "train_dataset": rows,
        "processing_class": byte_level,
        "peft_config": LoraConfig(task_type="CAUSAL_LM"),
    }
    network = tiny_network()

    def answer_logprobs(row):
        """Compute by hand the log-probabilities of the completion's tokens, with the EOS that TRL adds."""
        if style == "plain":
            prompt = byte_level.encode(row["prompt"])
            ids = [*byte_level.encode(row["prompt"] + row[column]), byte_level.eos_token_id]
        else:
            prompt = byte_level.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
            ids = byte_level.apply_chat_template(row["prompt"] + row[column])["input_ids"]
        return plain_logprobs(network, ids)[range(len(prompt) - 1, len(ids) - 1), ids[len(prompt) :]]

    expected = {}
    for column in set(rows.column_names) - {"prompt", "trained_spans"}:
        logprobs = torch.cat([answer_logprobs(row) for row in rows])
        if column == "completion":
            expected["loss"] = -logprobs.mean().item()
        else:
            expected[f"logps/{column}"] = logprobs.sum().item() / len(rows)
    assert set(expected) == ({"loss"} if trainer is SFTTrainer else {"logps/chosen", "logps/rejected"})

    stock = trainer(network, args=arguments, **parts)
    stock.train()  # one step, on all eight rows
    assert {key: stock.state.log_history[0][key] for key in expected} == pytest.approx(expected, rel=1e-5)


class Stop(Exception):
    pass


def stop_at(step):
    def on_step(entry):
        if entry["step"] == step:
            raise Stop

    return on_step


@pytest.fixture
def half_finished(byte_level, tmp_path):
    """A job of five steps whose progress in `tmp_path` ends at the second."""
    overrides = ["train.max_steps=5", "train.warmup_steps=4", "data.questions=3"]
    (job,) = jobs_of(byte_level, ["dpo-format-anchored"], overrides)
    with pytest.raises(Stop):
        train_in(tmp_path, trainer_of(tiny_network(), byte_level, [job]), job, stop_at(3))
    return job


def test_a_resumed_training_goes_on_in_the_same_order_to_the_same_adapter(
    half_finished, byte_level, tmp_path
):
    job, seen = half_finished, []
    resumed = train_in(tmp_path, trainer_of(tiny_network(), byte_level, [job]), job, seen.append)
    unbroken = trained(tiny_network(), byte_level, job, tmp_path)
    assert [entry["step"] for entry in seen] == [3, 4, 5]
    torch.testing.assert_close(resumed[0], unbroken[0], atol=0, rtol=0)
    assert resumed[1:] == unbroken[1:]


def test_damaged_progress_is_refused_with_a_remedy_that_works(half_finished, byte_level, tmp_path):
    job, path = half_finished, tmp_path / PROGRESS_FILE
    whole, content = path.read_bytes(), torch.load(path)
    one_bit_wrong = bytearray(whole)
    one_bit_wrong[whole.index(next(iter(content["weights"].values())).numpy().tobytes())] ^= 1
    damages = [
        lambda: path.write_bytes(b""),
        lambda: path.write_bytes(whole[: len(whole) // 2]),
        lambda: path.write_bytes(one_bit_wrong),
        lambda: torch.save([1, 2], path),
        lambda: torch.save({}, path),
        lambda: torch.save(content | {"weights": {"other": torch.zeros(2)}}, path),
    ]
    trainer = trainer_of(tiny_network(), byte_level, [job])
    for damage in damages:
        damage()
        with pytest.raises(lab.LabError, match=r"progress\.pt .* Delete that file and run the same command"):
            train_in(tmp_path, trainer, job)
    path.unlink()
    assert train_in(tmp_path, trainer, job)[1] == [1, 2, 4, 5]


def test_a_checkpoint_can_be_added_to_before_it_is_moved_into_place(byte_level, tmp_path):
    def add_record(draft, step):
        assert (draft / "adapter_model.safetensors").is_file()
        assert not (tmp_path / f"step-{step:04d}").exists()
        (draft / "record").write_text(str(step))

    (job,) = jobs_of(byte_level, ["sft-format"])
    train_in(tmp_path, trainer_of(tiny_network(), byte_level, [job]), job, on_checkpoint=add_record)
    assert [path.read_text() for path in sorted(tmp_path.glob("step-*/record"))] == ["1", "2", "3"]


def test_a_step_that_the_fp16_scaler_skips_is_reported(byte_level, tmp_path, monkeypatch, capsys):
    build = Accelerator.__init__

    def build_with_scaler(self, *args, **kwargs):  # accelerate makes one only for a GPU
        build(self, *args, **kwargs)
        self.scaler = torch.amp.GradScaler("cpu")

    monkeypatch.setattr(Accelerator, "__init__", build_with_scaler)
    network, done = tiny_network(), []

    def overflow_in_second_step(entry):
        done.append(entry)
        if entry["step"] == 1:
            weight = next(each for each in network.parameters() if each.requires_grad)
            weight.register_hook(lambda gradient: gradient + torch.inf if len(done) == 1 else gradient)

    (job,) = jobs_of(byte_level, ["sft-format"])
    last, _, log = train_in(tmp_path, trainer_of(network, byte_level, [job]), job, overflow_in_second_step)
    assert [entry.get("skipped") for entry in log] == [None, 1, None]
    assert "step 2 overflowed in fp16" in capsys.readouterr().err
    first, second = (load_file(tmp_path / f"step-000{step}/adapter_model.safetensors") for step in (1, 2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert not any(torch.equal(second[name], last[name]) for name in last)


@pytest.mark.parametrize("loss_type", get_args(LossType))
def test_the_options_accepted_with_a_loss_are_exactly_those_that_change_it_in_stock_trl(
    loss_type, byte_level
):
    (job,) = jobs_of(byte_level, ["dpo-mixed"], ["data.counterbalance=false", "train.batch_size=2"])
    needed = {"label_smoothing": 0.01} if loss_type == "exo_pair" else {}
    changes = [
        {"beta": 0.9},
        {"label_smoothing": 0.3},
        {"f_divergence_type": "js_divergence"},
        {"f_alpha_divergence_coef": 0.2},
        {"ld_alpha": 0.1},
        {"use_weighting": True},
        {"discopop_tau": 5.0},
    ]
    network = tiny_network()

    def stock_loss(options):
        with stock_trainer(
            copy.deepcopy(network), byte_level, job, loss_type=[loss_type], **options
        ) as stock:
            return first_batch_gradients(stock)[0]

    plain = stock_loss(needed)
    for change in changes:
        try:
            has_effect = stock_loss(needed | change) != plain
        except (ValueError, NotImplementedError):
            has_effect = False
        try:
            accepted = bool(DpoLoss(loss_type=loss_type, **needed | change))
        except ValidationError:
            accepted = False
        assert accepted == has_effect, change
