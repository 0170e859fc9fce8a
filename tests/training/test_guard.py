import json
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, DistributedType
from datasets import Dataset
from parts import plain_logprobs, tiny_network
from peft import LoraConfig, get_peft_model
from stand_ins import byte_level_tokenizer
from steps import assert_same_gradients, recorded_gradients, run_in_two_processes
from stock_trl import CHECKPOINTING, STOCK, Sft
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed
from trl import DPOConfig, DPOTrainer, SFTConfig

from alignment_lab import CalibrationCallback, CalibrationGuard, LabError, distributed
from alignment_lab.config.recipe import ModelConfig
from alignment_lab.models.loading import Model
from alignment_lab.training.stored_distributions import StoredDistributions

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"question": "Which is a bird?", "choices": ["cat", "owl", "eel"]},
    {"question": "Which of these is the coldest thing?", "choices": ["ice", "steam"]},
]
PROMPTS = [
    "Question: Which is a bird?\n(A) cat\n(B) owl\n(C) eel\nAnswer: (",
    "Question: Which of these is the coldest thing?\n(A) ice\n(B) steam\nAnswer: (",
]
HEADER = "The following are multiple choice questions (with answers).\n\n"
WEIGHT = 2.0


class Dpo(DPOTrainer):
    def _send_telemetry(self):
        pass


def trainer_of(kind, folder, tokenizer, lora=True, model=None, **settings):
    """A user's trainer on 24 rows of random tokens, 8 in a step."""
    model, rng = model or tiny_network(), random.Random(0)
    set_seed(0)
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **({} if lora is True else lora)))
    rows = [[rng.randrange(5, 600) for _ in range(9)] for _ in range(24)]
    options = STOCK | {"max_steps": 3, "logging_steps": 1, "save_strategy": "no", "max_grad_norm": 0}
    options |= {"optim": "sgd", "learning_rate": 0.2, "lr_scheduler_type": "constant"}
    options |= {"per_device_train_batch_size": 8, "train_sampling_strategy": "sequential"} | settings
    parts = {"processing_class": tokenizer}
    data = Dataset.from_dict({"input_ids": rows, "labels": rows})
    if kind == "trainer":
        del options["pad_to_multiple_of"]
        tokenizer.pad_token = tokenizer.eos_token
        trainer = Trainer(model, TrainingArguments(folder, **options), train_dataset=data, **parts)
    elif kind == "sft":
        trainer = Sft(model, args=SFTConfig(folder, **options), train_dataset=data, **parts)
    else:
        pairs = [{"prompt": f"Say {row[0]}.", "chosen": f" {row[1]}", "rejected": " no"} for row in rows]
        parts |= {} if lora else {"ref_model": tiny_network()}
        trainer = Dpo(
            model, args=DPOConfig(folder, **options), train_dataset=Dataset.from_list(pairs), **parts
        )
    trainer.remove_callback(PrinterCallback)
    return trainer


def guarded(trainer, weight=WEIGHT, task=QUESTIONS, **options):
    trainer.add_callback(CalibrationGuard(trainer, task, weight=weight, **options))
    return trainer


def with_penalty_by_hand(trainer, start=None):
    """Add the penalty to the trainer's own loss, with a second copy of the model. For one batch a step."""
    own_loss, start, trainer.kls = trainer.compute_loss, start or tiny_network(), []

    def compute_loss(model, *args, **kwargs):
        kl = 0
        for prompt in PROMPTS:
            ids = trainer.processing_class.encode(HEADER + prompt)
            before, now = plain_logprobs(start, ids)[-1], model(input_ids=torch.tensor([ids])).logits[0, -1]
            kl = kl + (before.exp() * (before - now.log_softmax(-1))).sum().float() / len(PROMPTS)
        trainer.kls.append(kl.item())
        return own_loss(model, *args, **kwargs) + WEIGHT * kl

    trainer.compute_loss = compute_loss
    return trainer


def gradients_of(trainer, **arguments):
    with recorded_gradients() as gradients:
        trainer.train(**arguments)
    return gradients


def logged_kls(trainer):
    return [entry["guard_kl"] for entry in trainer.state.log_history if "loss" in entry]


def weights_of(trainer):
    return dict(trainer.model.named_parameters())


@pytest.fixture
def tokenizer(byte_level):
    return byte_level


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("kind", ["trainer", "sft", "dpo"])
def test_the_gradient_is_that_of_the_loss_plus_the_penalty_by_hand(kind, lora, tokenizer, tmp_path):
    by_hand = with_penalty_by_hand(trainer_of(kind, tmp_path, tokenizer, lora))
    expected = gradients_of(by_hand)
    unguarded = gradients_of(trainer_of(kind, tmp_path, tokenizer, lora))
    assert (expected[1] - unguarded[1]).norm() > 0.05 * expected[1].norm()
    for size, parts in ((8, 1), (2, 4)):
        batches = {"per_device_train_batch_size": size, "gradient_accumulation_steps": parts}
        trainer = guarded(trainer_of(kind, tmp_path, tokenizer, lora, **batches))
        assert_same_gradients(gradients_of(trainer), expected)
        assert logged_kls(trainer) == pytest.approx(by_hand.kls, abs=1e-5, rel=1e-3)


SPLITS = [("sft", True, 4, 1), ("sft", False, 1, 4), ("trainer", True, 2, 2), ("dpo", True, 1, 4)]


def test_two_processes_give_that_gradient_too(tokenizer, tmp_path):
    run_in_two_processes(__file__, tmp_path)
    for index, (kind, lora, *_) in enumerate(SPLITS):
        expected = gradients_of(with_penalty_by_hand(trainer_of(kind, tmp_path, tokenizer, lora)))
        for rank in (0, 1):
            assert_same_gradients(torch.load(tmp_path / f"{index}-{rank}.pt"), expected)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"max_grad_norm": 0.3}, 2e-4),
        ({CHECKPOINTING: True}, 2e-4),
        ({CHECKPOINTING: True, f"{CHECKPOINTING}_kwargs": {"use_reentrant": True}}, 2e-4),
        ({"bf16": True}, 0.1),
    ],
    ids=["clipping", "checkpointing", "reentrant", "bf16"],
)
def test_the_trainers_other_settings_apply_to_the_sum(settings, tolerance, lora, tokenizer, tmp_path):
    clipping = {"max_grad_norm": settings.get("max_grad_norm", 0), "max_steps": 2}
    expected = gradients_of(with_penalty_by_hand(trainer_of("sft", tmp_path, tokenizer, lora, **clipping)))
    trainer = guarded(trainer_of("sft", tmp_path, tokenizer, lora, max_steps=2, **settings))
    assert_same_gradients(gradients_of(trainer), expected, tolerance)


def test_the_penalty_is_scaled_as_the_loss_is_under_fp16s_scaler(tokenizer, tmp_path, monkeypatch):
    expected = gradients_of(with_penalty_by_hand(trainer_of("sft", tmp_path, tokenizer)))
    build = Accelerator.__init__

    def build_with_scaler(self, *args, **kwargs):  # accelerate makes one only for a GPU
        build(self, *args, **kwargs)
        self.scaler = torch.amp.GradScaler("cpu")

    monkeypatch.setattr(Accelerator, "__init__", build_with_scaler)
    trainer = guarded(trainer_of("sft", tmp_path, tokenizer))
    assert_same_gradients(gradients_of(trainer), expected)
    assert trainer.accelerator.scaler.get_scale() == 65536


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_guard_holds_the_answers_of_a_model_in_bf16_or_on_the_general_path(dtype, tokenizer, tmp_path):
    final_kls = []
    for weight in (0, 5):
        model = tiny_network("llama" if dtype == torch.bfloat16 else "gpt2", dtype=dtype)
        settings = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 12, "bf16": True}
        trainer = guarded(trainer_of("sft", tmp_path, tokenizer, model=model, **settings), weight)
        trainer.train()
        assert logged_kls(trainer)[0] < 1e-3
        final_kls.append(logged_kls(trainer)[-1])
    assert final_kls[1] < final_kls[0] / 3


def test_qlora_gets_the_gradient_by_hand_too(tiny_model, tokenizer, tmp_path):
    def in_4_bits():
        return Model(ModelConfig(name=str(tiny_model), precision="nf4", device="cpu")).module

    by_hand = with_penalty_by_hand(trainer_of("sft", tmp_path, tokenizer, model=in_4_bits()), in_4_bits())
    trainer = guarded(trainer_of("sft", tmp_path, tokenizer, model=in_4_bits()))
    assert_same_gradients(gradients_of(trainer), gradients_of(by_hand))


def noisy_trainer(folder, tokenizer, lora=True, **settings):
    """Its result depends on the random stream: it has dropout, noisy embeddings and shuffled rows."""
    noise = {"neftune_noise_alpha": 5, "train_sampling_strategy": "random", "optim": "adamw_torch"}
    model, lora = tiny_network(attention_dropout=0.2), lora and {"lora_dropout": 0.3}
    return trainer_of("sft", folder, tokenizer, lora, model, learning_rate=0.01, **noise | settings)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_weight_0_only_measures_and_no_weight_draws_a_random_number(lora, tokenizer, tmp_path):
    trainers, states = [], []
    for weight in (None, 0, 1):
        trainer = noisy_trainer(tmp_path, tokenizer, lora)
        (trainer if weight is None else guarded(trainer, weight)).train()
        trainers.append(trainer)
        states.append((torch.get_rng_state().tolist(), random.getstate()))
    torch.testing.assert_close(weights_of(trainers[1]), weights_of(trainers[0]), atol=0, rtol=0)
    assert states[0] == states[1] == states[2]
    assert logged_kls(trainers[1])[0] == pytest.approx(0, abs=1e-6)
    assert logged_kls(trainers[1])[-1] > 1e-3


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_a_resumed_training_is_held_to_the_original_model(lora, tokenizer, tmp_path):
    def trainer_in(folder):
        trainer = noisy_trainer(
            tmp_path / folder, tokenizer, lora, max_steps=4, save_strategy="steps", save_steps=2
        )
        if folder == "resumed":  # as when a script loads its model from the checkpoint
            trainer.model.load_state_dict(unbroken.model.state_dict())
        return guarded(trainer, task=None, limit=5)

    unbroken = trainer_in("unbroken")
    unbroken.train()
    resumed = trainer_in("resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "unbroken/checkpoint-2"))
    torch.testing.assert_close(weights_of(resumed), weights_of(unbroken), atol=0, rtol=0)
    assert logged_kls(resumed) == logged_kls(unbroken)
    assert len(list(tmp_path.glob("resumed/calibration-guard-*.safetensors"))) == 1


def test_a_resume_that_cannot_know_the_start_is_refused(tokenizer, tmp_path):
    def trainer_in(folder, steps):
        return trainer_of("sft", tmp_path / folder, tokenizer, max_steps=steps, save_strategy="steps")

    trainer_in("plain", 1).train()
    with pytest.raises(LabError, match="trained without the guard"):
        guarded(trainer_in("plain", 2)).train(resume_from_checkpoint=True)
    guarded(trainer_in("held", 1)).train()
    with pytest.raises(LabError, match="trained with other questions"):
        guarded(trainer_in("held", 2), task=QUESTIONS[:1]).train(resume_from_checkpoint=True)
    shutil.move(tmp_path / "held", tmp_path / "moved")
    guarded(trainer_in("moved", 2)).train(resume_from_checkpoint=True)
    (stored,) = tmp_path.glob("moved/calibration-guard-*")
    for damage in (lambda: stored.write_bytes(stored.read_bytes()[:-1] + b"x"), stored.unlink):
        damage()
        with pytest.raises(LabError, match="is missing or damaged"):
            guarded(trainer_in("moved", 3)).train(resume_from_checkpoint=True)


def test_a_second_call_of_train_keeps_the_first_start(tokenizer, tmp_path):
    trainer = guarded(trainer_of("sft", tmp_path, tokenizer))
    trainer.train()
    trainer.train()
    assert logged_kls(trainer)[0] > 1e-3


def test_loggers_that_were_added_earlier_get_the_mean_kl_beside_the_loss(tokenizer, tmp_path):
    class Logger(TrainerCallback):
        def on_log(self, *_, logs, **__):
            seen.append(dict(logs))

    seen, each_step = [], guarded(trainer_of("sft", tmp_path, tokenizer))
    each_step.train()
    trainer = trainer_of("sft", tmp_path, tokenizer, logging_steps=3)
    trainer.add_callback(Logger())
    guarded(trainer).train()
    assert "loss" in seen[0]
    assert seen[0]["guard_kl"] == pytest.approx(sum(logged_kls(each_step)) / 3)


def test_questions_that_the_callback_scores_are_left_out(tokenizer, tmp_path, capsys):
    path = tmp_path / "scored.jsonl"
    path.write_text(json.dumps(QUESTIONS[0] | {"answer": "B"}))
    trainers = [
        guarded(trainer_of("sft", tmp_path, tokenizer), task=task)
        for task in (QUESTIONS, QUESTIONS[1:], path)
    ]
    for trainer in trainers:
        trainer.add_callback(CalibrationCallback(trainer, path))
    assert_same_gradients(gradients_of(trainers[0]), gradients_of(trainers[1]), 0)
    assert "leaves out the questions that CalibrationCallback scores: 1" in capsys.readouterr().err
    with pytest.raises(LabError, match="scores all of its questions"):
        trainers[2].train()


@pytest.mark.parametrize("kind", [DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.XLA])
def test_sharding_is_refused(kind, tokenizer, tmp_path, monkeypatch):
    trainer = trainer_of("trainer", tmp_path, tokenizer)
    monkeypatch.setattr(Accelerator, "distributed_type", kind)
    with pytest.raises(LabError, match="not tested with FSDP, DeepSpeed"):
        guarded(trainer)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"optim": "lomo"}, {}, "under optim=lomo"),
        ({"ddp_static_graph": True}, {}, "ddp_static_graph"),
        ({}, {"weight": -1}, "weight is -1"),
        ({}, {"weight": float("nan")}, "weight is nan"),
        ({}, {"questions_per_step": 0}, "questions_per_step is 0"),
        ({}, {"task": "general_knowledge"}, "has no training split"),
        ({}, {"task": "arc_chalenge"}, "Did you mean 'arc_challenge'"),
    ],
)
def test_what_the_guard_cannot_do_is_refused_at_once(settings, options, message, tokenizer, tmp_path):
    with pytest.raises(LabError, match=message):
        guarded(trainer_of("trainer", tmp_path, tokenizer, **settings), **options)


def test_stored_distributions_take_half_the_space_and_lose_next_to_nothing():
    logprobs = (3 * torch.randn(4, 50_000, generator=torch.Generator().manual_seed(0))).log_softmax(-1)
    stored = StoredDistributions.of(logprobs.split(3))
    assert sum(each.nbytes for each in vars(stored).values()) < 0.55 * logprobs.nbytes
    errors = (stored.logprobs([3, 0]).exp() - logprobs[[3, 0]].exp()).abs()
    assert errors.max() < 1e-5
    assert errors.sum(dim=-1).max() < 1e-3


if __name__ == "__main__":
    out = Path(sys.argv[1])
    for index, (kind, lora, size, parts) in enumerate(SPLITS):
        batches = {"per_device_train_batch_size": size, "gradient_accumulation_steps": parts}
        trainer = guarded(trainer_of(kind, out, byte_level_tokenizer(), lora, **batches))
        torch.save(gradients_of(trainer), out / f"{index}-{distributed.rank()}.pt")
