"""Time us beside lm-eval and TRL on the CPU, in turn, and check that the results agree.

Both sides get the same weights, prompts, precision and threads. docs/speed.md has the method.
"""

import argparse
import contextlib
import sys
import tempfile
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import workloads
from made_up import MadeUp
from side_by_side import PRECOMPUTED, Race, apart, command_lap, race
from workloads import SHOTS, Work

from alignment_lab.config.recipe import PAPER_SCHEMES

PARTS = ("scoring", "training", "study", "floor", "memory", "commands")
SCHEMES = ("sft-mixed", "dpo-mixed", "kto-mixed", "grpo-mixed")
PEER_BATCH_SIZES = (1, 4, 16)
STUDY_QUESTIONS = 24
GRPO_STEPS = 2
"""Few, because a step has eight samples of each question, and TRL computes each from its start."""
TOLERANCES = {"fp32": (np.max, 1e-3), "bf16": (np.mean, 0.1)}
"""Which difference between the two sides' results counts, and its limit. bf16 keeps 8 bits of each logit."""


def report(work: Work, name: str, result: Race, comparable: bool = True) -> None:
    summary, tolerance = TOLERANCES[work.precision]
    gap, sides = summary(result.differences), (result.peer, result.ours)
    cells = [name, *(f"{lap.seconds:.2f} s" for lap in sides), f"{result.ratio:.1f}"]
    cells += [
        *(f"{lap.peak_bytes / 1e9:.2f} GB" for lap in sides),
        f"{gap:.0e}" if comparable else "Other samples",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    if comparable and not gap <= tolerance:
        raise SystemExit(f"{name}: the results differ by more than {tolerance}.")


@cache
def best_batch_size(work: Work, shots: int) -> int:
    pilot = replace(work, limit=min(work.limit or 16, 16 if shots == 0 else 4))
    sizes = [size for size in PEER_BATCH_SIZES if size <= (pilot.limit or size)]
    return min(sizes, key=lambda size: apart(workloads.stock_scoring, pilot, shots, size).seconds)


@cache
def best_dpo_settings(work: Work) -> dict[str, Any]:
    pilot = partial(apart, workloads.stock_training, replace(work, steps=1), "dpo-mixed", True)
    return min(({}, PRECOMPUTED), key=lambda settings: pilot(settings).seconds)


def scoring(work: Work, repeats: int) -> None:
    for shots in SHOTS:
        size = best_batch_size(work, shots)
        result = race(
            partial(apart, workloads.our_scoring, work, shots),
            partial(apart, workloads.stock_scoring, work, shots, size),
            repeats,
        )
        report(
            work,
            f"MMLU {shots}-shot, {len(result.ours.result) // 4} questions; lm-eval, batch {size}",
            result,
        )


def training(work: Work, scheme: str, repeats: int, counterbalance: bool) -> None:
    settings, samples = best_dpo_settings(work) if scheme == "dpo-mixed" else {}, scheme == "grpo-mixed"
    work = replace(work, steps=min(work.steps, GRPO_STEPS)) if samples else work
    result = race(
        partial(apart, workloads.our_training, work, scheme, counterbalance),
        partial(apart, workloads.stock_training, work, scheme, counterbalance, settings),
        repeats,
    )
    report(work, f"{scheme} step; TRL{', precomputed reference' * bool(settings)}", result, not samples)


def study(work: Work) -> None:
    """Once only, as the peers take minutes."""
    short = replace(work, limit=min(work.limit or STUDY_QUESTIONS, STUDY_QUESTIONS))
    sizes, settings = {shots: best_batch_size(work, shots) for shots in SHOTS}, best_dpo_settings(work)
    result = race(
        partial(apart, workloads.our_study, short),
        partial(apart, workloads.stock_study, short, sizes, settings),
        repeats=1,
    )
    report(work, f"A study of six schemes and {short.limit} questions, fp32; TRL and lm-eval", result)


def floor(work: Work, repeats: int) -> None:
    for shots in SHOTS:
        seconds = median(apart(workloads.our_scoring, work, shots).seconds for _ in range(repeats))
        rate = apart(workloads.matrix_rate, work)
        share = apart(workloads.scoring_flops, work, shots) / seconds / rate
        print(f"{shots}-shot in {work.precision}: {seconds:.1f} s, {share:.0%} of {rate / 1e9:.0f} GFLOP/s")


def memory(work: Work) -> None:
    with tempfile.TemporaryDirectory() as out:
        peak = command_lap(*work.eval_command(out), "--shots", 5, "--limit", 4).peak_bytes
    print(f"Peak memory of eval in {work.precision}: {peak / 1e9:.2f} GB")


def commands(work: Work) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        command_lap(*(stored := [*work.eval_command("stored"), "--limit", 20]))
        large = MadeUp(Path("large"), n=14_042).base()
        for scheme, seed in product(PAPER_SCHEMES, range(3)):
            large.trained(scheme, [1, 2, 4, 8, 16, 32], seed, subset=range(14_042))
        wanted = {
            "--help": partial(command_lap, "--help"),
            "A recipe with an error": partial(
                command_lap, "study", "quickstart", "train.max_step=3", status=1
            ),
            "An eval whose scores are stored": partial(command_lap, *stored),
            "compare on 108 checkpoints": partial(command_lap, "compare", "large"),
        }
        for name, lap in wanted.items():
            print(f"{name}: {median(lap().seconds for _ in range(5)):.2f} s")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, help="MMLU's CSV files, in place of the hub")
    parser.add_argument("--subject", default="astronomy")
    parser.add_argument("--limit", type=int, help="questions, in place of the whole subject")
    parser.add_argument(
        "--precision",
        choices=TOLERANCES,
        default="bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32",
        help="of both sides in scoring and training; by default bf16 if the processor has units for it",
    )
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--schemes", choices=SCHEMES, nargs="+", default=SCHEMES)
    parser.add_argument("--random-batches", action="store_true", help="in place of counterbalanced ones")
    parser.add_argument("--repeats", type=int, default=3, help="each time is the median of this many")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    given = parser.parse_args(arguments)
    data = given.data and given.data.resolve()
    equal = Work(
        given.model, data, given.subject, given.limit, given.steps, given.precision, same_library=True
    )
    by_default = replace(equal, precision="fp32", same_library=False)

    print(f"{equal.name}, {equal.precision}, {torch.get_num_threads()} threads\n")
    print("| Work; peer | Its time | Ours | Ratio | Its peak | Ours | Results differ by |")
    print(f"| --- |{' ---: |' * 6}")
    parts = {
        "scoring": lambda: scoring(equal, given.repeats),
        "training": lambda: [
            training(equal, each, given.repeats, not given.random_batches) for each in given.schemes
        ],
        "study": lambda: study(by_default),
        "floor": lambda: floor(by_default, given.repeats),
        "memory": lambda: memory(by_default),
        "commands": lambda: commands(by_default),
    }
    for part in given.only:
        parts[part]()


if __name__ == "__main__":
    main(sys.argv[1:])
