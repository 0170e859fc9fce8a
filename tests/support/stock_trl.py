"""TRL's own trainers on a job's tokens: the peer in the benchmark, and the reference in the tests."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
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

    precompute_seconds = 0.0

    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset

    def _precompute_ref_logps(self, *arguments: Any) -> Dataset:
        start = time.perf_counter()
        dataset = super()._precompute_ref_logps(*arguments)
        self.precompute_seconds = time.perf_counter() - start
        return dataset

    def _send_telemetry(self) -> None:
        pass


@contextmanager
def stock_trainer(module: Any, tokenizer: Any, job: Job, **settings: Any) -> Iterator[Any]:
    """Yield stock TRL's trainer for a job with `warmup_steps=0`. Afterwards `module` is as it was."""
    set_seed(job.seed)
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=job.recipe.lora.r,
        lora_alpha=job.recipe.lora.lora_alpha,
        target_modules="all-linear",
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
    options |= job.scheme.loss.model_dump(exclude_none=True) | settings
    if module.device.type == "cuda":
        options |= {"use_cpu": False, "bf16": module.dtype == torch.bfloat16}
    with tempfile.TemporaryDirectory() as folder:
        if job.scheme.objective == "sft":
            kind, arguments = Sft, SFTConfig(folder, **options)
        else:
            kind, arguments = Dpo, DPOConfig(folder, **{"beta": job.train.dpo.beta, **options})
        arguments._n_gpu = min(arguments.n_gpu, 1)
        adapted = get_peft_model(module, lora)
        rows = Dataset.from_list([job.rows[index].columns() for index in job.order()])
        trainer = kind(adapted, args=arguments, train_dataset=rows, processing_class=tokenizer)
        trainer.remove_callback(PrinterCallback)
        yield trainer
    del module.forward
    adapted.unload().eval()


def first_batch_gradients(trainer: Any) -> tuple[float, dict[str, torch.Tensor]]:
    """Return the first batch's loss and gradients, from a random adapter so that no gradient is zero."""
    weights = {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    generator = torch.Generator().manual_seed(1)
    for weight in weights.values():
        weight.data = (torch.randn(weight.shape, generator=generator) * 0.3 / max(weight.shape) ** 0.5).to(
            weight
        )
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in weights.items()}
