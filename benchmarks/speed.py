"""Time us beside lm-eval and TRL on the CPU, in turn, and check that the results agree.

Both sides get the same weights, prompts, precision and threads. docs/speed.md has the method.
"""

import argparse
import io
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import workloads
from side_by_side import PRECOMPUTED, Race, quieten, race, timed
from workloads import SHOTS, Work

PARTS = ("scoring", "training", "study", "commands")
PEER_BATCH_SIZES = (1, 4, 16)
STUDY_QUESTIONS = 24
TOLERANCES = {"fp32": (np.max, 1e-3), "bf16": (np.mean, 0.1)}
"""Which difference between the two sides' results counts, and its limit. bf16 keeps 8 bits of each logit."""


def _silence() -> None:
    """Progress bars would break the table. An exception still reaches the parent."""
    quieten()
    sys.stderr = io.StringIO()


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a process that has only imported the libraries, so that its peak memory is this work's."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["workloads"])
    with ProcessPoolExecutor(1, context, initializer=_silence) as pool:
        return pool.submit(function, *arguments).result()


def report(work: Work, name: str, result: Race) -> None:
    summary, tolerance = TOLERANCES[work.precision]
    gap, sides = summary(result.differences), (result.peer, result.ours)
    cells = [name, *(f"{lap.seconds:.2f} s" for lap in sides), f"{result.ratio:.1f}"]
    cells += [*(f"{lap.peak_bytes / 1e9:.2f} GB" for lap in sides), f"{gap:.0e}"]
    print(f"| {' | '.join(cells)} |", flush=True)
    if not gap <= tolerance:
        raise SystemExit(f"{name}: the results differ by more than {tolerance}.")


@cache
def best_batch_size(work: Work, shots: int) -> int:
    pilot = replace(work, limit=min(work.limit or 16, 16))
    return min(PEER_BATCH_SIZES, key=lambda size: apart(workloads.stock_scoring, pilot, shots, size).seconds)


@cache
def best_dpo_settings(work: Work) -> dict[str, Any]:
    pilot = partial(apart, workloads.stock_training, replace(work, steps=2), "dpo-mixed", True)
    return min(({}, PRECOMPUTED), key=lambda settings: pilot(settings).seconds)


def scoring(work: Work, repeats: int) -> list[str]:
    rates, notes = apart(workloads.matrix_rates, work), []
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
        reached = apart(workloads.scoring_flops, work, shots) / result.ours.seconds
        theirs, ours = (f"{reached / rate:.0%} of {rate / 1e9:.0f} GFLOP/s" for rate in rates)
        notes.append(f"{shots}-shot floor: {theirs} (torch's linear layer), {ours} (the one we use)")
    return notes


def training(work: Work, repeats: int, counterbalance: bool) -> None:
    for scheme, settings in (("sft-mixed", {}), ("dpo-mixed", best_dpo_settings(work))):
        result = race(
            partial(apart, workloads.our_training, work, scheme, counterbalance),
            partial(apart, workloads.stock_training, work, scheme, counterbalance, settings),
            repeats,
        )
        report(work, f"{scheme} step; TRL{', precomputed reference' * bool(settings)}", result)


def study(work: Work) -> None:
    """Once only, as the peers take minutes."""
    sizes, settings = {shots: best_batch_size(work, shots) for shots in SHOTS}, best_dpo_settings(work)
    short = replace(work, limit=min(work.limit or STUDY_QUESTIONS, STUDY_QUESTIONS))
    result = race(
        partial(apart, workloads.our_study, short),
        partial(apart, workloads.stock_study, short, sizes, settings),
        repeats=1,
    )
    report(work, f"A study of six schemes and {short.limit} questions; TRL and lm-eval", result)


def commands() -> list[str]:
    stored = Path(__file__).parents[1] / "tests/stored/format-1/study"
    wanted = {
        "--help": (["--help"], 0),
        "a recipe error": (["study", "quickstart", "train.max_step=3"], 1),
        "compare": (["compare", stored], 0),
    }
    notes = []
    with tempfile.TemporaryDirectory() as folder:
        for name, (arguments, status) in wanted.items():
            command = [sys.executable, "-m", "alignment_lab", *arguments]
            laps = [
                timed(partial(subprocess.run, command, capture_output=True, cwd=folder)) for _ in range(5)
            ]
            if laps[0].result.returncode != status:
                raise SystemExit(f"{name} went wrong: {laps[0].result.stderr.decode()}")
            notes.append(f"{name}: {median(lap.seconds for lap in laps):.2f} s")
    return notes


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, help="MMLU's CSV files, in place of the hub")
    parser.add_argument("--subject", default="astronomy")
    parser.add_argument("--limit", type=int, help="questions, in place of the whole subject")
    parser.add_argument("--precision", choices=TOLERANCES, default="fp32", help="of both sides")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--random-batches", action="store_true", help="in place of counterbalanced ones")
    parser.add_argument("--repeats", type=int, default=3, help="each time is the median of this many")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    given = parser.parse_args(arguments)
    work = Work(given.model, given.data, given.subject, given.limit, given.steps, given.precision)

    print(f"{work.name}, {work.precision}, {torch.get_num_threads()} threads\n")
    print("| Work; peer | Its time | Ours | Ratio | Its peak | Ours | Results differ by |")
    print(f"| --- |{' ---: |' * 6}")
    notes = scoring(work, given.repeats) if "scoring" in given.only else []
    if "training" in given.only:
        training(work, given.repeats, not given.random_batches)
    if "study" in given.only:
        study(work)
    print("", *notes, *(commands() if "commands" in given.only else ()), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
