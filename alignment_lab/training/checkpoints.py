"""What happens after each step: checking the loss, stopping, and saving enough to resume after a crash."""

import io
import math
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from alignment_lab import distributed
from alignment_lab.errors import LabError
from alignment_lab.models.adapters import save_adapter
from alignment_lab.progress import say
from alignment_lab.runs.layout import PROGRESS_FILE, step_name
from alignment_lab.storage import replacing, write_bytes
from alignment_lab.training.plan import Job

_SAVE_SECONDS = 300
# fp16's scaler starts at 65,536 and skips steps until gradients fit, which a short training cannot spare.
_FIRST_LOSS_SCALE = 128.0
_NOT_LOGGED = ("epoch", "step_time")  # they would differ after a resume

StepLog = dict[str, float]
"""TRL's metrics of one step, by name."""


@dataclass
class Progress:
    """How far a job has come. That is all that resuming needs, as samples are seeded by their step."""

    log: list[StepLog] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    """The steps that have a checkpoint."""
    finished: bool = False
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path) -> "Progress":
        """Read the progress that is saved in `folder`. If there is none, the job is at its start."""
        path = folder / PROGRESS_FILE
        if not path.exists():
            return cls()
        try:
            with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not verify them
                if archive.testzip():
                    raise zipfile.BadZipFile("wrong checksum")
            progress = cls(**torch.load(path, map_location="cpu", weights_only=True))
        except Exception as error:  # damaged bytes can raise almost anything
            raise _unusable(path, "is damaged or cannot be read") from error
        if not (progress.log and progress.weights and progress.optimizer):
            raise _unusable(path, "is incomplete")
        return progress

    def save(self, folder: Path) -> None:
        content = io.BytesIO()
        torch.save(vars(self), content)
        write_bytes(folder / PROGRESS_FILE, content.getvalue())


def _unusable(path: Path, problem: str) -> LabError:
    return LabError(
        f"{path} {problem}, so this training cannot resume. Delete that file and run the same command: "
        "this one training then starts again from its first step."
    )


class Checkpointer(TrainerCallback):
    """Restores `progress` when training begins, and updates and saves it after each step.

    A resumed trainer counts its own steps from 0, so step numbers come from `progress`.
    """

    def __init__(
        self,
        trainer: Any,
        job: Job,
        progress: Progress,
        *,
        label: str,
        folder: Path,
        on_step: Callable[[StepLog], None],
        on_checkpoint: Callable[[Path, int], None],
    ) -> None:
        self._adapted, self._scaler = trainer.model, trainer.accelerator.scaler
        self._job, self._progress, self._label, self._folder = job, progress, label, folder
        self._on_step, self._on_checkpoint = on_step, on_checkpoint
        self._tokens_before = progress.log[-1]["num_tokens"] if progress.log else 0
        self._saved_at = time.monotonic()
        self._scale_before_step = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        progress = self._progress
        if progress.log:
            if _shapes(progress.weights) != _shapes(self._adapter_weights()):
                raise _unusable(self._folder / PROGRESS_FILE, "holds the weights of another adapter")
            self._adapted.load_state_dict(progress.weights, strict=False)
            optimizer.load_state_dict(progress.optimizer)
        if self._scaler:
            first_state = self._scaler.state_dict() | {"scale": _FIRST_LOSS_SCALE}
            self._scaler.load_state_dict(progress.scaler or first_state)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._scaler:
            self._scale_before_step = self._scaler.get_scale()

    def on_log(self, args: Any, state: Any, control: Any, logs: StepLog, optimizer: Any, **_: Any) -> None:
        """Record a step. The logged loss is the mean over all processes, so they all stop together."""
        if "loss" not in logs:
            return
        state.log_history.clear()  # or every step would be kept twice
        progress, train = self._progress, self._job.train
        step = len(progress.log) + 1
        progress.log.append(self._checked_entry(step, logs))
        self._on_step(progress.log[-1])
        if train.stop_loss and self._job.scheme.stopping_loss(logs) < train.stop_loss:
            control.should_training_stop = True
        progress.finished = control.should_training_stop
        has_checkpoint = progress.finished or train.saves_at(step)
        if has_checkpoint:
            progress.steps.append(step)
        if distributed.is_main():
            if has_checkpoint:
                self._save_checkpoint(step)
            if has_checkpoint or time.monotonic() - self._saved_at >= _SAVE_SECONDS:
                self._save_progress(optimizer)

    def _checked_entry(self, step: int, logs: StepLog) -> StepLog:
        """Return the step's entry in the log. A loss or gradient that is not finite ends the run."""
        # In fp16 an overflowing gradient is routine: the scaler skips the step and lowers its scale. Only the
        # scale shows this. accelerate's own flag stays false with a fused optimiser, which is always called.
        skipped = self._scaler and self._scaler.get_scale() < self._scale_before_step
        if not math.isfinite(logs["loss"] + (0.0 if self._scaler else logs.get("grad_norm", 0.0))):
            raise LabError(
                f"{self._label}: the loss or its gradient is not finite at step {step}. "
                "Lower train.learning_rate, or use the precision bf16 or fp32."
            )
        metrics = {
            key: value
            for key, value in logs.items()
            if key not in _NOT_LOGGED and value is not None and math.isfinite(value)
        }
        if skipped:
            metrics["skipped"] = 1
            say(f"{self._label}: step {step} overflowed in fp16 and was skipped. Use bf16 if you can.")
        return {"step": step, **metrics, "num_tokens": self._tokens_before + logs.get("num_tokens", 0)}

    def _save_checkpoint(self, step: int) -> None:
        with replacing(self._folder / step_name(step)) as draft:
            save_adapter(self._adapted, draft)
            self._on_checkpoint(draft, step)

    def _save_progress(self, optimizer: Any) -> None:
        progress = self._progress
        progress.weights = self._adapter_weights()
        progress.optimizer = optimizer.state_dict()
        progress.scaler = self._scaler.state_dict() if self._scaler else {}
        progress.save(self._folder)
        self._saved_at = time.monotonic()

    def _adapter_weights(self) -> dict[str, torch.Tensor]:
        return {name: each.detach() for name, each in self._adapted.named_parameters() if each.requires_grad}


def _shapes(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}
