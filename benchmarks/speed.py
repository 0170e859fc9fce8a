"""Time scoring beside lm-eval and training beside TRL, in turn, and check that the results agree.

Both sides get the same weights (already loaded), prompts, precision and threads, on the CPU.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from side_by_side import Race, job_of, quieten, race, timed, training_race
from stock_lm_eval import lm_eval_logprobs

from alignment_lab.eval.exam import prepare_exam
from alignment_lab.eval.scoring import score
from alignment_lab.models.loading import Model
from alignment_lab.questions.protocol import Assignment, Setting
from alignment_lab.questions.sampling import demonstrations
from alignment_lab.questions.tasks import load_task
from alignment_lab.recipe import ModelSettings

SUBJECTS = ("astronomy", "college_biology", "high_school_geography")
QUESTIONS_A_SUBJECT = 40
PEER_BATCH_SIZES = (1, 4, 16)
STEPS = 8
TOLERANCE = 1e-3


def report(name: str, result: Race) -> None:
    gap = result.differences.max()
    print(
        f"| {name} | {result.peer:.2f} s | {result.ours:.2f} s | {result.ratio:.1f} | {gap:.0e} |", flush=True
    )
    if not gap <= TOLERANCE:
        raise SystemExit(f"{name}: the results differ by more than {TOLERANCE}.")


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
    result = race(
        lambda: timed(lambda: score(model.network, model.tokenizer, prepare()).letter_logprobs.ravel()),
        lambda: timed(partial(peer, pairs, best)),
        repeats,
    )
    report(f"MMLU {shots}-shot, {len(task.questions)} questions; lm-eval at batch size {best}", result)


def training(model: Model, scheme: str, counterbalance: bool, repeats: int) -> None:
    result = training_race(model, job_of(model, scheme, STEPS, counterbalance), repeats)
    report(f"{scheme} step, {'counterbalanced' if counterbalance else 'random'} batches of 8; TRL", result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, help="MMLU's CSV files, in place of the hub")
    parser.add_argument("--repeats", type=int, default=1, help="each time is the median of this many")
    parser.add_argument("--only", choices=["scoring", "training"])
    arguments = parser.parse_args()
    quieten()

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
