"""Training one scheme with TRL, with each of its consequential defaults set on purpose."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import PreTrainedModel, PrinterCallback, set_seed
from trl import DPOConfig, SFTConfig

from alignment_lab import distributed
from alignment_lab.errors import LabError
from alignment_lab.models.adapters import new_adapter, start_from
from alignment_lab.models.budget import TokenBudget
from alignment_lab.training.checkpoints import Checkpointer, Progress, StepLog
from alignment_lab.training.kl_penalty import Anchor
from alignment_lab.training.plan import Job
from alignment_lab.training.reference import Reference
from alignment_lab.training.trl_patch import DpoTrainer, SftTrainer, shared_prefixes


def train_job(
    network: PreTrainedModel,
    tokenizer: Any,
    job: Job,
    reference: Reference,
    budget: TokenBudget,
    folder: Path,
    on_step: Callable[[StepLog], None],
    start: Path | None = None,
) -> Progress:
    """Train to the end from wherever `folder` says the job stands. `network` is left as it was."""

    def attempt() -> Progress:
        progress = distributed.on_main(lambda: Progress.load(folder))
        if not progress.finished:
            with trainer_for(
                network, tokenizer, job.after(len(progress.log)), reference, budget, start
            ) as trainer:
                trainer.steps_before = sum("skipped" not in entry for entry in progress.log)
                trainer.add_callback(Checkpointer(trainer, job, progress, folder, on_step))
                trainer.train()
        return progress

    if distributed.count() == 1:
        return budget.fit(attempt)
    try:
        return attempt()
    except torch.OutOfMemoryError as error:  # the other processes are waiting for this one's gradients
        raise LabError(
            f"{job.label}: memory ran out in the backward pass. Run the same command with "
            f"model.token_budget={budget.tokens // 2}, and it goes on from the last checkpoint."
        ) from error


@contextmanager
def trainer_for(
    network: PreTrainedModel,
    tokenizer: Any,
    job: Job,
    reference: Reference,
    budget: TokenBudget,
    start: Path | None = None,
) -> Iterator[Any]:
    """TRL's trainer for `job`, on the shared-prefix forward. The adapter is new, or a copy of `start`."""
    set_seed(job.seed)
    _disable_dropout(network)
    # accelerate launch exports its own configuration's precision, which would turn autocast on unrecorded.
    own_precision = patch.dict(os.environ, ACCELERATE_MIXED_PRECISION="no")
    with new_adapter(network, job.lora) as adapted, tempfile.TemporaryDirectory() as scratch, own_precision:
        parts = {
            "model": adapted,
            "train_dataset": Dataset.from_list(job.rows),
            "processing_class": tokenizer,
        }
        try:
            arguments = _arguments(job, network, scratch)
            trainer = (SftTrainer if job.scheme.objective == "sft" else DpoTrainer)(args=arguments, **parts)
        except (ValueError, NotImplementedError) as error:
            raise LabError(f"TRL refuses the settings of {job.label}: {error}") from error
        # Only now, or TRL would find a trained adapter and make a second one to serve as its reference.
        as_started = start_from(adapted, start) if start else adapted.disable_adapter
        if isinstance(trainer, DpoTrainer):
            trainer.use_reference(partial(reference.logprobs, network, budget, as_started))
        if job.scheme.anchor:
            trainer.anchor = Anchor(job.scheme.anchor, job.rows, network, budget, adapted.disable_adapter)
        trainer.remove_callback(PrinterCallback)
        with shared_prefixes(network, budget, trainer.anchor):
            yield trainer


def _arguments(job: Job, network: PreTrainedModel, output_dir: str) -> SFTConfig | DPOConfig:
    train = job.train
    common = {
        "output_dir": output_dir,
        "seed": job.seed,
        "max_steps": train.max_steps,
        "per_device_train_batch_size": train.batch_size // train.accumulation_steps // distributed.count(),
        "gradient_accumulation_steps": train.accumulation_steps,
        "learning_rate": train.learning_rate,
        "warmup_steps": train.warmup_steps,
        "weight_decay": train.weight_decay,
        "max_grad_norm": train.max_grad_norm,
        "train_sampling_strategy": "sequential",  # shuffling rows would split the counterbalanced groups
        "max_length": None,
        "pad_to_multiple_of": None,
        "use_cpu": network.device.type == "cpu",
        "ddp_find_unused_parameters": bool(getattr(network.config, "num_experts_per_tok", 0)),
        "ddp_broadcast_buffers": False,
        "dataloader_pin_memory": False,
        # No autocast, so that training computes as scoring does. Only fp16 needs it, for its loss scaling.
        "bf16": False,
        "fp16": network.dtype == torch.float16 and network.device.type == "cuda",
        "gradient_checkpointing": False,
        "router_aux_loss_coef": 0.0,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # or a NaN would be logged as the mean of earlier losses
        "save_strategy": "no",
        "log_level_replica": "error",
        "report_to": "none",
        "disable_tqdm": True,
    }
    loss = job.scheme.loss.model_dump(exclude_none=True)
    if job.scheme.objective == "sft":
        arguments = SFTConfig(**common, **loss)
    else:
        arguments = DPOConfig(**common, **{"beta": train.dpo.beta, **loss})
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or several visible GPUs would mean DataParallel
    return arguments


def _disable_dropout(network: PreTrainedModel) -> None:
    """Shared tokens would share their dropout masks, and the policy would not start as the reference."""
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and ("drop" in name or "jitter" in name):
                setattr(module, name, 0.0)
