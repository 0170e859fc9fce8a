"""TRL's own trainers on a job's tokens: the peer in the benchmark, and the reference in the tests."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import alignment_lab.models.loading  # noqa: F401 (before PEFT, or bitsandbytes asks the hub for a kernel)

# isort: split
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import PrinterCallback, set_seed
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer

from alignment_lab.training.plan import Job
from alignment_lab.training.trainers import CHECKPOINTING

# TRL at its fastest on a CPU: fp32, no activation checkpointing, no padding beyond the longest row.
STOCK = {
    "use_cpu": True,
    "bf16": False,
    CHECKPOINTING: False,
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


class Kto(KTOTrainer):
    """Fed our tokens, as `Dpo` is."""

    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset

    def _send_telemetry(self) -> None:
        pass


class Grpo(GRPOTrainer):
    """Reads its prompts as text. If set, `replay` gives the samples in place of `generate`."""

    replay: Callable[[], list[list[int]]] | None = None

    def _generate_single_turn(self, *arguments: Any) -> Any:
        return (self.replay(), None, None) if self.replay else super()._generate_single_turn(*arguments)

    def _send_telemetry(self) -> None:
        pass


def same_text(completion_ids: list[list[int]], wanted: list[list[int]], **_: Any) -> list[float]:
    return [1.0 if ids == right else 0.0 for ids, right in zip(completion_ids, wanted, strict=True)]


@contextmanager
def stock_trainer(module: Any, tokenizer: Any, job: Job, **settings: Any) -> Iterator[Any]:
    """Yield stock TRL's trainer for a job with `warmup_steps=0`. Afterwards `module` is as it was."""
    set_seed(job.seed)
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=job.recipe.lora.r,
        lora_alpha=job.recipe.lora.lora_alpha,
        target_modules="all-linear",
        **job.recipe.lora.options.given(),
    )
    options = STOCK | {
        "max_steps": job.train.max_steps,
        "per_device_train_batch_size": job.train.batch_size,
        "learning_rate": job.train.learning_rate,
        "max_grad_norm": job.train.max_grad_norm,
        "lr_scheduler_type": job.train.lr_scheduler_type,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
    }
    train, examples = job.train, [job.rows[index] for index in job.order()]
    rows, parts = [row for example in examples for row in example.trl_rows()], {}
    if job.scheme.objective == "sft":
        kind, config = Sft, SFTConfig
        options |= {"label_smoothing_factor": train.sft.label_smoothing, **job.scheme.loss.model_dump()}
    elif job.scheme.objective == "dpo":
        kind, config = Dpo, DPOConfig
        options |= {"beta": train.dpo.beta, **job.scheme.loss.model_dump(exclude_none=True)}
    elif job.scheme.objective == "kto":
        kind, config = Kto, KTOConfig
        options |= {"per_device_train_batch_size": 2 * train.batch_size, **train.kto.own_options()}
    else:
        kind, config, parts = Grpo, GRPOConfig, {"reward_funcs": same_text}
        rows = [
            {"prompt": tokenizer.decode(each.prompt + each.given), "wanted": each.rewarded}
            for each in examples
        ]
        options |= train.grpo.own_options() | {
            "per_device_train_batch_size": train.grpo.num_generations * train.batch_size,
            "max_completion_length": len(examples[0].rewarded),
            "shuffle_dataset": False,
        }
    options |= train.options.given() | settings
    if module.device.type == "cuda":
        options |= {"use_cpu": False, "bf16": module.dtype == torch.bfloat16}
    with tempfile.TemporaryDirectory() as folder:
        arguments = config(folder, **options)
        arguments._n_gpu = min(arguments.n_gpu, 1)
        adapted = get_peft_model(module, lora)
        dataset = Dataset.from_list(rows)
        trainer = kind(adapted, args=arguments, train_dataset=dataset, processing_class=tokenizer, **parts)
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
