"""Training one scheme with TRL, with each of its consequential defaults set on purpose."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from transformers import PreTrainedModel, PrinterCallback, TrainerCallback, set_seed
from trl import DPOConfig, SFTConfig

from alignment_lab.errors import LabError
from alignment_lab.models.adapters import new_adapter, save_adapter
from alignment_lab.storage import replacing
from alignment_lab.training.plan import Job
from alignment_lab.training.reference import Reference
from alignment_lab.training.seam import DpoTrainer, SftTrainer, shared_prefixes

StepLog = dict[str, float]


def train_job(
    network: PreTrainedModel,
    tokenizer: Any,
    job: Job,
    reference: Reference,
    checkpoint_path: Callable[[int], Path],
    on_step: Callable[[StepLog], None],
) -> tuple[list[int], list[StepLog]]:
    """Returns the steps that were saved, and TRL's log of each step. `network` is left as it was."""
    with trainer_for(network, tokenizer, job, reference) as trainer:
        steps = _Steps(job, trainer.model, checkpoint_path, on_step)
        trainer.add_callback(steps)
        trainer.train()
    return steps.saved, steps.logs


@contextmanager
def trainer_for(network: PreTrainedModel, tokenizer: Any, job: Job, reference: Reference) -> Iterator[Any]:
    """TRL's trainer for `job`, on a new adapter and the shared-prefix forward."""
    set_seed(job.seed)
    _disable_dropout(network)
    with new_adapter(network, job.lora) as adapted, tempfile.TemporaryDirectory() as scratch:
        parts = {
            "model": adapted,
            "train_dataset": Dataset.from_list(job.rows),
            "processing_class": tokenizer,
        }
        try:
            arguments = _arguments(job, network, scratch)
            trainer = (SftTrainer if job.scheme.objective == "sft" else DpoTrainer)(args=arguments, **parts)
        except (ValueError, NotImplementedError) as error:
            raise LabError(f"TRL refuses the settings of {job.name}: {error}") from error
        if isinstance(trainer, DpoTrainer):
            trainer.use_reference(partial(reference.logprobs, network, adapted.disable_adapter))
        trainer.remove_callback(PrinterCallback)
        with shared_prefixes(network):
            yield trainer


def _arguments(job: Job, network: PreTrainedModel, output_dir: str) -> SFTConfig | DPOConfig:
    train = job.train
    common = {
        "output_dir": output_dir,
        "seed": job.seed,
        "max_steps": train.max_steps,
        "per_device_train_batch_size": train.batch_size // train.accumulation_steps,
        "gradient_accumulation_steps": train.accumulation_steps,
        "learning_rate": train.learning_rate,
        "warmup_steps": train.warmup_steps,
        "weight_decay": train.weight_decay,
        "max_grad_norm": train.max_grad_norm,
        "train_sampling_strategy": "sequential",  # shuffling rows would split the counterbalanced groups
        "max_length": None,
        "pad_to_multiple_of": None,
        "use_cpu": network.device.type == "cpu",
        "dataloader_pin_memory": False,
        # No autocast, so that training computes as scoring does. Only fp16 needs it, for its loss scaling.
        "bf16": False,
        "fp16": network.dtype == torch.float16 and network.device.type == "cuda",
        "gradient_checkpointing": False,
        "router_aux_loss_coef": 0.0,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # or a NaN would be logged as the mean of earlier losses
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    loss = job.scheme.loss.model_dump(exclude_none=True)
    if job.scheme.objective == "sft":
        arguments = SFTConfig(**common, **loss)
    else:
        arguments = DPOConfig(**common, **{"beta": train.dpo.beta, **loss})
    if arguments.world_size > 1:
        raise LabError("Training runs in one process. Start it without torchrun or accelerate launch.")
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


class _Steps(TrainerCallback):
    """After each step: refuse a loss that is not finite, stop on a loss that is met, save a checkpoint."""

    def __init__(
        self,
        job: Job,
        adapted: PeftModel,
        checkpoint_path: Callable[[int], Path],
        on_step: Callable[[StepLog], None],
    ) -> None:
        self.job, self.adapted, self.checkpoint_path, self.on_step = job, adapted, checkpoint_path, on_step
        self.saved: list[int] = []
        self.logs: list[StepLog] = []

    def on_log(self, args: Any, state: Any, control: Any, logs: StepLog, **_: Any) -> None:
        if "loss" not in logs:
            return
        step, train = state.global_step, self.job.train
        # In fp16 an overflowing gradient is routine: the loss scaler skips that step.
        if not math.isfinite(logs["loss"] + (0.0 if args.fp16 else logs.get("grad_norm", 0.0))):
            raise LabError(
                f"{self.job.name}: the loss or its gradient is not finite at step {step}. "
                "Lower train.learning_rate, or use the precision bf16 or fp32."
            )
        if train.stop_loss and logs["loss"] < train.stop_loss:
            control.should_training_stop = True
        if control.should_training_stop or train.saves_at(step):
            with replacing(self.checkpoint_path(step)) as draft:
                save_adapter(self.adapted, draft)
            self.saved.append(step)
        self.logs.append({"step": step, **{key: value for key, value in logs.items() if key != "epoch"}})
        self.on_step(self.logs[-1])
