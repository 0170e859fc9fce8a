"""TRL's own trainers on a job's tokens: the peer in the benchmark, and the reference in the tests."""

from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import PrinterCallback, set_seed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from alignment_lab.training.plan import Job

# TRL at its fastest on a CPU: fp32, no activation checkpointing, no padding beyond the longest row.
STOCK = {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "pad_to_multiple_of": None,
    "report_to": "none",
    "disable_tqdm": True,
}


class Sft(SFTTrainer):
    def _send_telemetry(self) -> None:
        pass


class Dpo(DPOTrainer):
    """Fed our tokens, since it has no way to take them and would append an EOS to text."""

    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset

    def _send_telemetry(self) -> None:
        pass


def stock_trainer(network: Any, tokenizer: Any, job: Job, folder: str | Path, **extra: Any) -> Any:
    """It has no warm-up, so it matches a job with `warmup_steps=0`."""
    set_seed(job.seed)
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=job.lora.r, lora_alpha=job.lora.lora_alpha, target_modules="all-linear"
    )
    options = STOCK | {
        "max_steps": job.train.max_steps,
        "per_device_train_batch_size": job.train.batch_size,
        "learning_rate": job.train.learning_rate,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
    }
    options |= job.scheme.loss.model_dump(exclude_none=True) | extra
    if job.scheme.objective == "sft":
        kind, arguments = Sft, SFTConfig(str(folder), **options)
    else:
        kind, arguments = Dpo, DPOConfig(str(folder), **{"beta": job.train.dpo.beta, **options})
    rows = Dataset.from_list(job.rows)
    trainer = kind(
        get_peft_model(network, lora), args=arguments, train_dataset=rows, processing_class=tokenizer
    )
    trainer.remove_callback(PrinterCallback)
    return trainer
