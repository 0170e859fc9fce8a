"""Fine-tunes to audit: by stock TRL trainers, and with changes planted by hand."""

import json

import numpy as np
import torch
from datasets import Dataset
from parts import plain_scores
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import alignment_lab as lab
from alignment_lab.training.trainers import CHECKPOINTING

ALL_LINEAR = {"task_type": "CAUSAL_LM", "r": 4, "target_modules": "all-linear"}


def write_exam(path, count=16, answers=True):
    head = "question,A,B,C" + ",answer" * answers
    rows = (
        f"What follows {i}?,n{i + 1},n{i + 5},n{i + 9}" + f",{'ABC'[i % 3]}" * answers for i in range(count)
    )
    path.write_text("\n".join([head, *rows]) + "\n")
    return path


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder).eval()


def stock_trainer(kind, model, tokenizer, out, lora, steps=4, **settings):
    """Saves at every second step. `model` is a folder, or a PeftModel to train further."""
    settings = {
        "max_steps": steps,
        "save_steps": 2,
        "logging_steps": 1,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "use_cpu": True,
        "bf16": False,
        CHECKPOINTING: False,
        "report_to": "none",
        "disable_tqdm": True,
    } | settings
    prompts = [f"Question: {n}\nAnswer:" for n in range(8)]
    columns = (
        {"completion": [" (A)"] * 8} if kind == "sft" else {"chosen": [" (A)"] * 8, "rejected": [" (B)"] * 8}
    )
    trainer, config = (SFTTrainer, SFTConfig) if kind == "sft" else (DPOTrainer, DPOConfig)
    return trainer(
        model if hasattr(model, "config") else str(model),
        args=config(output_dir=str(out), **settings),
        train_dataset=Dataset.from_dict({"prompt": prompts, **columns}),
        processing_class=tokenizer,
        peft_config=LoraConfig(**ALL_LINEAR) if lora else None,
    )


def random_adapter(network, seed=1, only="", **options):
    """Attach LoRA, and move those of its weights whose names hold `only`."""
    torch.manual_seed(seed)
    adapted = get_peft_model(network, LoraConfig(**ALL_LINEAR | options))
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            if weight.requires_grad and only in name:
                weight.add_(0.1 * torch.randn_like(weight))
    return adapted.eval()


def save_checkpoint(model, folder, step, loss=1.0, **state):
    """Lay a model out as a Trainer would, without a tokenizer."""
    checkpoint = folder / f"checkpoint-{step}"
    model.save_pretrained(checkpoint)
    log = [{"step": each, "loss": loss / each} for each in range(1, step + 1)]
    (checkpoint / "trainer_state.json").write_text(
        json.dumps({"global_step": step, "log_history": log} | state)
    )
    return checkpoint


def sharpened(folder, temperature):
    """The model whose logits are `temperature` times those of the one in `folder`."""
    network = load(folder)
    with torch.no_grad():
        network.model.norm.weight.mul_(temperature)
    return network


def predictions_of(audit, row):
    return lab.Predictions.load(audit.out / row["predictions"])


def error_of(audit, row, network, tokenizer):
    """The largest difference of a stored letter's log-probability from a plain forward pass."""
    stored = predictions_of(audit, row)
    plain = [plain_scores(network, tokenizer, prompt, 3)[1] for prompt in stored.table["prompt"].to_pylist()]
    return np.abs(stored.letter_logprobs - plain).max()
