"""Timing us and a peer in turn on the same work, and a training step as one such piece of work."""

import logging
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import datasets
import numpy as np
import torch
from stock_trl import stock_trainer

from alignment_lab.data_gen.schemes import load_schemes
from alignment_lab.data_gen.sources import TrainingSource
from alignment_lab.models.loading import Model
from alignment_lab.training.plan import Job, plan_jobs
from alignment_lab.training.reference import Reference
from alignment_lab.training.trainers import trainer_for
from alignment_lab.variants import load_variants

Timed = Callable[[], tuple[float, Any]]
"""Does the work once, and returns its seconds and its result."""


@dataclass(frozen=True)
class Race:
    ours: float
    peer: float
    differences: np.ndarray
    """Between the two results, in absolute value."""

    @property
    def ratio(self) -> float:
        return self.peer / self.ours


def quieten() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def race(ours: Timed, peer: Timed, repeats: int) -> Race:
    runs = [(ours(), peer()) for _ in range(repeats)]
    our_time, peer_time = (median(run[side][0] for run in runs) for side in (0, 1))
    return Race(our_time, peer_time, np.abs(np.subtract(runs[0][0][1], runs[0][1][1])))


def job_of(model: Model, scheme: str, steps: int, counterbalance: bool = True) -> Job:
    """As in the llama-7b recipe, but with no warm-up, which the peer counts differently."""
    overrides = {"train.max_steps": steps, "train.warmup_steps": 0, "data.counterbalance": counterbalance}
    (variant,) = load_variants("llama-7b", overrides)
    groups = TrainingSource(variant.recipe).groups(0)
    return plan_jobs(variant, load_schemes([scheme]), 0, groups, model.tokenizer, model.max_length)[0]


def training_race(model: Model, job: Job, repeats: int) -> Race:
    """The mean step of a whole short training, so that DPO's reference counts on both sides."""
    steps = job.train.max_steps

    def step(trainer: Any) -> tuple[float, list[float]]:
        seconds, _ = timed(trainer.train)
        return seconds / steps, [entry["loss"] for entry in trainer.state.log_history[:steps]]

    def ours() -> tuple[float, list[float]]:
        with trainer_for(model.network, model.tokenizer, job, Reference([job.rows]), model.budget) as trainer:
            return step(trainer)

    def peer() -> tuple[float, list[float]]:
        with stock_trainer(model.network, model.tokenizer, job) as trainer:
            return step(trainer)

    return race(ours, peer, repeats)
