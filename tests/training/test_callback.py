import pytest
import torch
from datasets import Dataset
from parts import tiny_network
from peft import LoraConfig
from stock_trl import CHECKPOINTING, STOCK, Dpo, Sft
from transformers import Trainer, TrainerCallback, TrainingArguments
from trl import DPOConfig, SFTConfig

import alignment_lab as lab

pytestmark = pytest.mark.slow

TOKENS = torch.randint(2, 600, (24, 10), generator=torch.Generator().manual_seed(0)).tolist()
COMMON = {"max_steps": 5, "logging_steps": 3, "learning_rate": 0.01, "save_strategy": "no"}


def plain_trainer(tokenizer, folder):
    rows = Dataset.from_dict({"input_ids": TOKENS, "labels": TOKENS})
    arguments = TrainingArguments(folder, use_cpu=True, report_to="none", disable_tqdm=True, **COMMON)
    tokenizer.pad_token = tokenizer.eos_token
    return Trainer(tiny_network("gpt2"), arguments, train_dataset=rows, processing_class=tokenizer)


def sft_trainer(tokenizer, folder):
    arguments = SFTConfig(folder, **STOCK | COMMON | {CHECKPOINTING: True})
    lora = LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.3)
    rows = Dataset.from_dict({"input_ids": TOKENS})
    return Sft(tiny_network(), arguments, train_dataset=rows, processing_class=tokenizer, peft_config=lora)


def dpo_trainer(tokenizer, folder):
    rows = Dataset.from_list(
        [{"prompt_ids": t[:6], "chosen_ids": t[6:8], "rejected_ids": t[8:]} for t in TOKENS]
    )
    parts = {
        "train_dataset": rows,
        "processing_class": tokenizer,
        "peft_config": LoraConfig(task_type="CAUSAL_LM"),
    }
    return Dpo(tiny_network(), args=DPOConfig(folder, **STOCK, **COMMON), **parts)


class Listener(TrainerCallback):
    def __init__(self):
        self.heard = {}

    def on_log(self, args, state, control, logs, **_):
        self.heard.setdefault(state.global_step, {}).update(logs)


@pytest.mark.parametrize("make", [plain_trainer, sft_trainer, dpo_trainer])
def test_calibration_is_logged_and_training_is_unchanged(make, byte_level, tmp_path):
    alone = make(byte_level, tmp_path)
    alone.train()
    watched, listener = make(byte_level, tmp_path), Listener()
    watched.add_callback(lab.CalibrationCallback(watched, "general_knowledge", every=2, limit=30))
    watched.add_callback(listener)
    watched.train()

    torch.testing.assert_close(watched.model.state_dict(), alone.model.state_dict(), atol=0, rtol=0)
    losses = [
        [entry for entry in trainer.state.log_history if "loss" in entry] for trainer in (alone, watched)
    ]
    assert losses[0] == losses[1] != []
    key = "eval_general_knowledge_confidence"
    logged = {entry["step"]: entry[key] for entry in watched.state.log_history if key in entry}
    assert list(logged) == [0, 2, 4, 5]
    assert logged == {step: logs[key] for step, logs in listener.heard.items() if key in logs}

    final = watched.model.merge_and_unload() if make is not plain_trainer else watched.model
    final.save_pretrained(tmp_path / "final")
    byte_level.save_pretrained(tmp_path / "final")
    (row,) = lab.evaluate(tmp_path / "final", "general_knowledge", limit=30, out=tmp_path / "run").rows
    assert logged[5] == pytest.approx(row["confidence"], rel=1e-3)
