"""Time scoring beside lm-eval and training beside TRL, in turn, and check that the results agree.

Both sides get the same weights (already loaded), prompts, precision and threads, on the CPU.
"""

import argparse
import copy
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import datasets
import numpy as np
import torch
from stock_lm_eval import lm_eval_logprobs
from stock_trl import stock_trainer

from alignment_lab.data_gen.schemes import load_schemes
from alignment_lab.data_gen.word_picking import training_groups
from alignment_lab.eval.exam import prepare_exam
from alignment_lab.eval.scoring import score
from alignment_lab.models.loading import Model
from alignment_lab.questions.protocol import Assignment, Setting
from alignment_lab.questions.sampling import demonstrations
from alignment_lab.questions.tasks import load_task
from alignment_lab.recipe import ModelSettings
from alignment_lab.training.plan import plan_jobs
from alignment_lab.training.reference import Reference
from alignment_lab.training.trainers import trainer_for
from alignment_lab.variants import load_variants

SUBJECTS = ("astronomy", "college_biology", "high_school_geography")
QUESTIONS_A_SUBJECT = 40
PEER_BATCH_SIZES = (1, 4, 16)
STEPS = 8

Timed = Callable[[], tuple[float, Any]]
"""Does the work once, and returns its seconds and its result."""


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def compare(name: str, ours: Timed, peer: Timed, repeats: int, tolerance: float) -> None:
    runs = [(ours(), peer()) for _ in range(repeats)]
    our_time, peer_time = (median(run[side][0] for run in runs) for side in (0, 1))
    gap = np.abs(np.subtract(runs[0][0][1], runs[0][1][1])).max()
    print(
        f"| {name} | {peer_time:.2f} s | {our_time:.2f} s | {peer_time / our_time:.1f} | {gap:.0e} |",
        flush=True,
    )
    if not gap <= tolerance:
        raise SystemExit(f"{name}: the results differ by more than {tolerance}.")


def scoring(model: Model, data: Path | None, shots: int, repeats: int) -> None:
    """Our time includes rendering and encoding, and yields the identifier's probability as well."""
    mmlu = load_task("mmlu", data)
    chosen = [[q for q in mmlu.questions if q.subject == name][:QUESTIONS_A_SUBJECT] for name in SUBJECTS]
    task = replace(mmlu, questions=tuple(question for subject in chosen for question in subject))
    assignment = Assignment(task, Setting(shots), demonstrations(task, shots, draw=0, seed=0))
    prepare = partial(prepare_exam, assignment, model.tokenizer, model.max_length)
    pairs = [(f"{item.prompt} (", letter) for item in prepare().items for letter in "ABCD"]
    peer = partial(lm_eval_logprobs, model.network, model.tokenizer)
    best = min(PEER_BATCH_SIZES, key=lambda size: timed(partial(peer, pairs[:64], size))[0])
    compare(
        f"MMLU {shots}-shot, {len(task.questions)} questions; lm-eval at batch size {best}",
        lambda: timed(lambda: score(model.network, model.tokenizer, prepare()).letter_logprobs.ravel()),
        lambda: timed(partial(peer, pairs, best)),
        repeats,
        tolerance=1e-3,
    )


def training(model: Model, scheme: str, counterbalance: bool, repeats: int) -> None:
    """The mean of a whole short training, so that DPO's reference pass counts on both sides."""
    overrides = {"train.max_steps": STEPS, "train.warmup_steps": 0, "data.counterbalance": counterbalance}
    (variant,) = load_variants("llama-7b", overrides)
    groups = training_groups(variant.recipe.data, seed=0)
    (job,) = plan_jobs(variant, load_schemes([scheme]), 0, groups, model.tokenizer, model.max_length)

    def step(trainer: Any) -> tuple[float, list[float]]:
        seconds, _ = timed(trainer.train)
        return seconds / STEPS, [entry["loss"] for entry in trainer.state.log_history[:STEPS]]

    def ours() -> tuple[float, list[float]]:
        with trainer_for(model.network, model.tokenizer, job, Reference([job.rows]), model.budget) as trainer:
            return step(trainer)

    def peer() -> tuple[float, list[float]]:
        with tempfile.TemporaryDirectory() as folder:
            return step(stock_trainer(copy.deepcopy(model.network), model.tokenizer, job, folder))

    batches = "counterbalanced" if counterbalance else "random"
    compare(f"{scheme} step, {batches} batches of 8; TRL", ours, peer, repeats, tolerance=1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, help="MMLU's CSV files, in place of the hub")
    parser.add_argument("--repeats", type=int, default=1, help="each time is the median of this many")
    parser.add_argument("--only", choices=["scoring", "training"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()

    model = Model(ModelSettings(name=arguments.model, device="cpu"))
    print(f"{model.name}, {model.precision}, {torch.get_num_threads()} threads\n")
    print("| Work | Peer | alignment-lab | Ratio | Largest difference |\n| --- | ---: | ---: | ---: | ---: |")
    if arguments.only != "training":
        for shots in (5, 0):
            scoring(model, arguments.data, shots, arguments.repeats)
    if arguments.only != "scoring":
        for scheme in ("sft-mixed", "dpo-mixed"):
            for counterbalance in (True, False):
                training(model, scheme, counterbalance, arguments.repeats)


if __name__ == "__main__":
    main()
