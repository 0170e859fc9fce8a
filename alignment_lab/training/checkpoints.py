"""What happens after each step: the checks, the stop, and saving enough to go on after a crash."""

import io
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from alignment_lab import distributed
from alignment_lab.contenders import step_name
from alignment_lab.errors import LabError
from alignment_lab.models.adapters import save_adapter
from alignment_lab.progress import say
from alignment_lab.storage import replacing, write_bytes
from alignment_lab.training.plan import Job

PROGRESS_FILE = "progress.pt"
_SAVE_SECONDS = 300
# fp16's scaler starts at 65,536 and skips steps until gradients fit, which a short training cannot spare.
_FIRST_LOSS_SCALE = 128.0

StepLog = dict[str, float]


@dataclass
class Progress:
    """How far a job has come. Nothing in training is random, so this is all that resuming needs."""

    log: list[StepLog] = field(default_factory=list)
    """TRL's figures for each step."""
    steps: list[int] = field(default_factory=list)
    """Those with a checkpoint."""
    finished: bool = False
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path) -> "Progress":
        path = folder / PROGRESS_FILE
        return cls(**torch.load(path, map_location="cpu", weights_only=True)) if path.is_file() else cls()

    def save(self, folder: Path) -> None:
        content = io.BytesIO()
        torch.save(vars(self), content)
        write_bytes(folder / PROGRESS_FILE, content.getvalue())


class Checkpointer(TrainerCallback):
    """Carries `progress` on from where it stands. The trainer counts its own steps from 0."""

    def __init__(
        self, trainer: Any, job: Job, progress: Progress, folder: Path, on_step: Callable[[StepLog], None]
    ) -> None:
        self._job, self._progress, self._folder, self._on_step = job, progress, folder, on_step
        self._adapted, self._scaler = trainer.model, trainer.accelerator.scaler
        self._accelerator = trainer.accelerator
        self._tokens_before = progress.log[-1]["num_tokens"] if progress.log else 0
        self._saved_at = time.monotonic()

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        if self._progress.log:
            self._adapted.load_state_dict(self._progress.weights, strict=False)
            optimizer.load_state_dict(self._progress.optimizer)
            if self._scaler:
                self._scaler.load_state_dict(self._progress.scaler)
        elif self._scaler:
            self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": _FIRST_LOSS_SCALE})

    def on_log(self, args: Any, state: Any, control: Any, logs: StepLog, optimizer: Any, **_: Any) -> None:
        """The logged loss is the mean over all processes, so all of them decide alike."""
        if "loss" not in logs:
            return
        progress, train = self._progress, self._job.train
        step = len(progress.log) + 1
        # In fp16 an overflowing gradient is routine: the loss scaler skips that step.
        if not math.isfinite(logs["loss"] + (0.0 if args.fp16 else logs.get("grad_norm", 0.0))):
            raise LabError(
                f"{self._job.label}: the loss or its gradient is not finite at step {step}. "
                "Lower train.learning_rate, or use the precision bf16 or fp32."
            )
        figures = {key: value for key, value in logs.items() if key != "epoch" and math.isfinite(value)}
        if self._scaler and self._accelerator.optimizer_step_was_skipped:
            figures["skipped"] = 1
            say(f"{self._job.label}: step {step} overflowed in fp16 and changed nothing. Prefer bf16.")
        progress.log.append({"step": step, **figures, "num_tokens": self._tokens_before + logs["num_tokens"]})
        self._on_step(progress.log[-1])
        if train.stop_loss and logs["loss"] < train.stop_loss:
            control.should_training_stop = True
        progress.finished = control.should_training_stop
        if progress.finished or train.saves_at(step):
            progress.steps.append(step)
        if distributed.is_main():
            self._save(step, optimizer)

    def _save(self, step: int, optimizer: Any) -> None:
        progress = self._progress
        if step in progress.steps:
            with replacing(self._folder / step_name(step)) as draft:
                save_adapter(self._adapted, draft)
        elif time.monotonic() - self._saved_at < _SAVE_SECONDS:
            return
        progress.weights = {
            name: p.detach() for name, p in self._adapted.named_parameters() if p.requires_grad
        }
        progress.optimizer = optimizer.state_dict()
        progress.scaler = self._scaler.state_dict() if self._scaler else {}
        progress.save(self._folder)
        self._saved_at = time.monotonic()
