"""Training jobs with TRL. Every default of TRL's that could change a result is set on purpose."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import PreTrainedModel, PrinterCallback, TrainingArguments, set_seed

from alignment_lab import distributed
from alignment_lab.errors import LabError
from alignment_lab.models.adapters import new_adapter, start_from
from alignment_lab.models.budget import TokenBudget, is_out_of_memory
from alignment_lab.progress import say
from alignment_lab.training.checkpoints import Checkpointer, Progress, StepLog
from alignment_lab.training.kl_penalty import KlPenalty
from alignment_lab.training.objectives.base import TrlTrainer
from alignment_lab.training.plan import Job
from alignment_lab.training.reference import Reference
from alignment_lab.training.trl_patch import SharedPrefixForward, TrainerPatch, patched

# transformers renamed this argument within the range of versions that we support, and warns of the old name.
CHECKPOINTING = (
    "activation_checkpointing"
    if hasattr(TrainingArguments, "activation_checkpointing")
    else "gradient_checkpointing"
)


class JobTrainer:
    """Trains the jobs of one loaded model, and leaves the model as it was after each.

    Jobs with the same seed and parent share the log-probabilities of their reference model.
    """

    def __init__(
        self, module: PreTrainedModel, tokenizer: Any, budget: TokenBudget, jobs: Sequence[Job]
    ) -> None:
        self._module, self._tokenizer, self._budget, self._jobs = module, tokenizer, budget, jobs
        self._references: dict[tuple[int, Job | None], Reference] = {}

    def train(
        self,
        job: Job,
        *,
        label: str,
        folder: Path,
        start: Path | None,
        on_step: Callable[[StepLog], None],
        on_checkpoint: Callable[[Path, int], None],
    ) -> Progress:
        """Train `job` to its end and save its checkpoints in `folder`, resuming from any progress there.

        `label` names the job in messages, and `start` is the final adapter of its parent. Every process
        calls `on_step` after each new step. The main process calls `on_checkpoint(draft, step)` with the
        folder of each checkpoint, before that folder is moved into place.
        """

        def attempt() -> Progress:
            progress = distributed.on_main(lambda: Progress.load(folder))
            if not progress.finished:
                with self.trl_trainer(job, start, steps_done=len(progress.log)) as trainer:
                    checkpointer = Checkpointer(
                        trainer,
                        job,
                        progress,
                        label=label,
                        folder=folder,
                        on_step=on_step,
                        on_checkpoint=on_checkpoint,
                    )
                    trainer.add_callback(checkpointer)
                    trainer.train()
                if all(entry.get("frac_reward_zero_std") == 1 for entry in progress.log):
                    say(
                        f"{label}: in every group all samples had the same reward, so the rewards taught "
                        "nothing. Raise train.grpo.num_generations, or start_from an SFT scheme."
                    )
            return progress

        if distributed.count() == 1:
            return self._budget.fit(attempt)
        try:
            return attempt()
        except RuntimeError as error:  # no retry: the others are waiting for this one's gradients
            if not is_out_of_memory(error):
                raise
            raise LabError(
                f"{label}: memory ran out in the backward pass. Run the same command with "
                f"model.token_budget={self._budget.tokens // 2}, and it resumes from the last checkpoint."
            ) from error

    @contextmanager
    def trl_trainer(self, job: Job, start: Path | None = None, steps_done: int = 0) -> Iterator[Any]:
        """Yield TRL's trainer for the rest of `job`, with a new adapter or a copy of the one in `start`."""
        module, trl = self._module, job.scheme.trl_trainer(job.train)
        forward = SharedPrefixForward(module, self._budget, trl.temperature, trl.label_smoothing)
        set_seed(job.seed)
        _disable_dropout(module)
        with (
            new_adapter(module, job.recipe.lora) as adapted,
            tempfile.TemporaryDirectory() as scratch,
            # accelerate launch exports its own precision, which would turn autocast on without a record.
            patch.dict(os.environ, ACCELERATE_MIXED_PRECISION="no"),
        ):
            try:
                config = trl.config_class(scratch, **_options(job, trl, module, steps_done))
                config._n_gpu = min(config.n_gpu, 1)  # or several visible GPUs would mean DataParallel
                trainer = patched(trl.trainer_class, trl.patch or TrainerPatch)(
                    model=adapted,
                    args=config,
                    train_dataset=Dataset.from_list([each for row in job.rows for each in row.trl_rows()]),
                    processing_class=self._tokenizer,
                    job=job,
                    steps_done=steps_done,
                    forward=forward,
                    **trl.arguments,
                )
            except (ValueError, NotImplementedError) as error:
                raise LabError(f"TRL refuses the settings of {job.name}: {error}") from error
            # Only now, or TRL would find a trained adapter and make a second one to serve as its reference.
            as_started = start_from(adapted, start) if start else adapted.disable_adapter
            trainer.use_reference(as_started, self._reference(job) if job.scheme.uses_reference else None)
            if job.scheme.anchor:
                penalty = KlPenalty(job.scheme.anchor, module, self._budget, adapted.disable_adapter)
                trainer.use_kl_penalty(penalty, trl.loss_is_share_of_step)
            trainer.remove_callback(PrinterCallback)
            with forward.installed():
                yield trainer

    def _reference(self, job: Job) -> Reference:
        key = job.seed, job.parent
        if key not in self._references:
            sharing = [each for each in self._jobs if (each.seed, each.parent) == key]
            rows = [each.rows for each in sharing if each.scheme.uses_reference]
            self._references[key] = Reference(self._module, self._budget, rows)
        return self._references[key]


def _options(job: Job, trl: TrlTrainer, module: PreTrainedModel, steps_done: int) -> dict[str, Any]:
    """Return the arguments of TRL's config: those of all objectives, the objective's, then the recipe's."""
    train = job.train
    step_rows = train.batch_size * len(job.rows[0].trl_rows()) * trl.copies
    shared = {
        "seed": job.seed,
        "max_steps": train.max_steps - steps_done,
        "per_device_train_batch_size": step_rows // train.accumulation_steps // distributed.count(),
        "gradient_accumulation_steps": train.accumulation_steps,
        "optim": "adamw_torch_fused",
        "learning_rate": train.learning_rate,
        "weight_decay": train.weight_decay,
        "max_grad_norm": train.max_grad_norm,
        "remove_unused_columns": False,
        "pad_to_multiple_of": None,
        "use_cpu": module.device.type == "cpu",
        "ddp_find_unused_parameters": bool(getattr(module.config, "num_experts_per_tok", 0)),
        "ddp_broadcast_buffers": False,
        "dataloader_pin_memory": False,
        # No autocast, so that training computes as scoring does. Only fp16 needs it, for its loss scaling.
        "bf16": False,
        "fp16": module.dtype == torch.float16 and module.device.type == "cuda",
        CHECKPOINTING: False,
        "router_aux_loss_coef": 0.0,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # or a NaN would be logged as the mean of earlier losses
        "save_strategy": "no",
        "log_level_replica": "error",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return shared | trl.options | train.options.given()


def _disable_dropout(module: PreTrainedModel) -> None:
    """Turn dropout off. Rows would share the masks of shared tokens, and the policy would differ from the
    reference before the first step."""
    for part in module.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0
        for name, value in vars(part).items():
            if isinstance(value, float) and ("drop" in name or "jitter" in name):
                setattr(part, name, 0.0)
