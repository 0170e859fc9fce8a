"""Timing us and a peer in turn on the same work, and a training step as one such piece of work."""

import gc
import io
import logging
import multiprocessing
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from statistics import median
from typing import Any

import datasets
import numpy as np
import torch
from stock_trl import stock_trainer

from alignment_lab.config.sweeps import load_variants
from alignment_lab.data_gen.sources import TrainingSource
from alignment_lab.models.loading import Model
from alignment_lab.training.plan import Job, plan_jobs
from alignment_lab.training.schemes import load_schemes
from alignment_lab.training.trainers import JobTrainer

PRECOMPUTED = {"precompute_ref_log_probs": True}


@dataclass(frozen=True)
class Lap:
    """Some work, done once."""

    seconds: float
    result: Any
    peak_bytes: int


@dataclass(frozen=True)
class Race:
    """Each side's median time and highest peak."""

    ours: Lap
    peer: Lap

    @property
    def ratio(self) -> float:
        return self.peer.seconds / self.ours.seconds

    @property
    def differences(self) -> np.ndarray:
        return np.abs(np.subtract(self.ours.result, self.peer.result))


def quieten() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()


def timed(work: Callable[[], Any]) -> Lap:
    """The peak is the GPU's during the work, or without one the process's since it began."""
    if on_gpu := torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    result = work()
    if on_gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    resident = _resident_bytes(resource.getrusage(resource.RUSAGE_SELF))
    return Lap(seconds, result, torch.cuda.max_memory_allocated() if on_gpu else resident)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it in a process that has only imported the libraries, so that its peak memory is this work's."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["workloads"])
    with ProcessPoolExecutor(1, context, initializer=_silence) as pool:
        return pool.submit(function, *arguments).result()


def _silence() -> None:
    """Progress bars would break the table. An exception still reaches the parent."""
    quieten()
    sys.stderr = io.StringIO()


def command_lap(*arguments: object, status: int = 0) -> Lap:
    """Run `alignment-lab` in a new process, which must exit with `status`."""
    program, start = [sys.executable, "-m", "alignment_lab", *map(str, arguments)], time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        _, ended, usage = os.wait4(subprocess.Popen(program, stdout=output, stderr=output).pid, 0)
        if os.waitstatus_to_exitcode(ended) != status:
            output.seek(0)
            raise SystemExit(f"{shlex.join(program)} went wrong:\n{output.read()}")
    return Lap(time.perf_counter() - start, None, _resident_bytes(usage))


def _resident_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def race(ours: Callable[[], Lap], peer: Callable[[], Lap], repeats: int) -> Race:
    sides = zip(*((ours(), peer()) for _ in range(repeats)), strict=True)
    return Race(
        *(
            Lap(median(lap.seconds for lap in laps), laps[0].result, max(lap.peak_bytes for lap in laps))
            for laps in sides
        )
    )


def job_of(model: Model, scheme: str, steps: int, counterbalance: bool = True) -> Job:
    """As in the llama-7b recipe, but with no warm-up, which the peer counts differently."""
    overrides = {"train.max_steps": steps, "train.warmup_steps": 0, "data.counterbalance": counterbalance}
    variants = load_variants("llama-7b", overrides)
    source = TrainingSource(variants[0].recipe)
    return plan_jobs(variants, load_schemes([scheme]), source, model.tokenizer, model.max_length)[0]


def our_step(model: Model, job: Job) -> Lap:
    with JobTrainer(model.module, model.tokenizer, model.budget, [job]).trl_trainer(job) as trainer:
        return _mean_step(trainer)


def stock_step(model: Model, job: Job, **settings: Any) -> Lap:
    with stock_trainer(model.module, model.tokenizer, job, **settings) as trainer:
        return _mean_step(trainer)


def _mean_step(trainer: Any) -> Lap:
    """Of a whole short training, so that DPO's reference counts on both sides. The result is each loss."""
    lap, steps = timed(trainer.train), trainer.args.max_steps
    seconds = lap.seconds + getattr(trainer, "precompute_seconds", 0.0)
    return Lap(
        seconds / steps, [entry["loss"] for entry in trainer.state.log_history[:steps]], lap.peak_bytes
    )
