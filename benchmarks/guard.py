"""What CalibrationGuard costs, and what it does, in ordinary LoRA fine-tuning with stock TRL.

    python benchmarks/guard.py ROWS.jsonl --data DIR

ROWS.jsonl has the columns `prompt` and `completion`, and no row is cut or packed. Each training runs in a
process of its own, so that its peak memory is its own. With `--score TASK` it also measures the drift.
"""

import argparse
import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import alignment_lab.models.loading

# isort: split
import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from scipy.special import log_softmax
from stock_trl import CHECKPOINTING, Sft
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from trl import SFTConfig

import alignment_lab as lab


@dataclass
class Measured:
    setup_seconds: float
    training_seconds: float
    guard_seconds: float
    """The part of `training_seconds` that was spent in the guard."""
    peak_bytes: int
    last_loss: float
    """The mean over the last quarter of the steps."""
    scores: str


class Clock(TrainerCallback):
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == 0:
            self.first_step = time.perf_counter()


class TimedGuard(lab.CalibrationGuard):
    seconds = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        start = time.perf_counter()
        super().on_step_begin(*args, **kwargs)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - start


def train(options: argparse.Namespace, guarded: bool) -> Measured:
    rows = [json.loads(line) for line in options.rows.read_text().splitlines()]
    rows = [{"prompt": row["prompt"] + "\n\n", "completion": row["completion"]} for row in rows]
    on_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            learning_rate=options.learning_rate,
            lr_scheduler_type="constant",
            max_length=None,
            bf16=True,
            use_cpu=not on_gpu,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{CHECKPOINTING: options.checkpointing},
        )
        trainer = Sft(
            AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16),
            args=config,
            train_dataset=Dataset.from_list(rows[: options.row_count]),
            processing_class=AutoTokenizer.from_pretrained(options.model),
            peft_config=LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, target_modules="all-linear"),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock := Clock())
        before = letter_logprobs(trainer, options) if options.score else None
        start = time.perf_counter()
        if guarded:
            trainer.add_callback(
                guard := TimedGuard(trainer, options.task, data=options.data, limit=options.limit)
            )
        trainer.train()
        end = time.perf_counter()
    peak = (
        torch.cuda.max_memory_allocated()
        if on_gpu
        else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return Measured(
        setup_seconds=clock.first_step - start,
        training_seconds=end - clock.first_step,
        guard_seconds=guard.seconds if guarded else 0.0,
        peak_bytes=peak,
        last_loss=float(np.mean(losses[3 * len(losses) // 4 :])),
        scores="" if before is None else describe_change(before, letter_logprobs(trainer, options)),
    )


def letter_logprobs(trainer: Any, options: argparse.Namespace) -> np.ndarray:
    """Return (N, K) log-probabilities, renormalised over the letters."""
    with tempfile.TemporaryDirectory() as out:
        (row,) = lab.evaluate(
            trainer.model,
            options.score,
            tokenizer=trainer.processing_class,
            data=options.data,
            limit=options.scored,
            shots=0,
            out=out,
        ).rows
        return log_softmax(lab.Predictions.load(Path(out, row["predictions"])).letter_logprobs, axis=1)


def describe_change(before: np.ndarray, after: np.ndarray) -> str:
    drift = np.nansum(np.exp(before) * (before - after), axis=1).mean()
    first, last = (np.exp(each).max(axis=1).mean() for each in (before, after))
    return f", drift {drift:.4f}, confidence from {first:.3f} to {last:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B")
    parser.add_argument("--task", default="arc_challenge", help="the guard's questions")
    parser.add_argument("--data", type=Path, help="the folder that holds the tasks' files")
    parser.add_argument("--limit", type=int, default=256, help="the guard's; it changes the set-up time")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--row-count", type=int, help="train on only the first rows of the file")
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--score", metavar="TASK", help="measure the drift on this task; it spoils the peak memory"
    )
    parser.add_argument("--scored", type=int, default=114, help="how many of its questions")
    options = parser.parse_args()

    results = []
    for guarded in (False, True):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            results.append(result := process.submit(train, options, guarded).result())
        print(
            f"{'with' if guarded else 'without'} the guard: set-up {result.setup_seconds:.1f} s, training "
            f"{result.training_seconds:.1f} s, peak memory {result.peak_bytes / 1e9:.2f} GB, last loss "
            f"{result.last_loss:.3f}{result.scores}",
            flush=True,
        )
    plain, held = results
    print(
        f"The guard adds {held.training_seconds / plain.training_seconds - 1:.1%} to the training time "
        f"({held.guard_seconds / (held.training_seconds - held.guard_seconds):.1%} by the clock within its "
        f"own run) and {held.peak_bytes / plain.peak_bytes - 1:.1%} to the peak memory."
    )


if __name__ == "__main__":
    main()
