"""Check a CUDA machine on a random model of Llama-7B's shape, with no downloads.

It needs a GPU of 24 GB and 16 GB of temporary disk. With --tiny the same code runs on a small model and
any device, which shows that the checks work and nothing about memory or speed.
"""

import argparse
import json
import math
import random
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from side_by_side import PRECOMPUTED, job_of, our_step, quieten, race, stock_step, timed
from stand_ins import byte_level_tokenizer, random_network
from stock_trl import first_batch_gradients, stock_trainer

import alignment_lab as lab
from alignment_lab.config.recipe import PAPER_SCHEMES, EvalConfig, ModelConfig
from alignment_lab.data_gen.word_picking import split_words
from alignment_lab.eval.task_loader import TaskLoader
from alignment_lab.models.loading import Model
from alignment_lab.models.scoring import score
from alignment_lab.questions.encoded import EncodedEvalSet, encode_eval_set
from alignment_lab.runs.run import Run
from alignment_lab.training.trainers import JobTrainer

LLAMA_7B = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "initializer_range": 0.02,
}
MEMORY_LIMITS = {"llama-7b": 24e9, "llama-7b-qlora": 12e9}
CONTEXT_BYTES = 1e9  # what CUDA takes outside torch's allocator
SHALLOW = 4  # layers of the model that is also run in fp32, which at full depth would take 27 GB

Check = tuple[str, str, bool]
"""What was checked, what was measured, and whether that is acceptable."""


@dataclass(frozen=True)
class Size:
    shape: dict[str, Any]
    questions: int
    longest_words: int
    steps: int


FULL = Size(LLAMA_7B, questions=256, longest_words=1200, steps=16)
TINY = Size({"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.02}, 6, 20, steps=2)


def save_model(folder: Path, shape: dict[str, Any]) -> str:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        module = random_network(dtype=torch.bfloat16, **shape)
    module.save_pretrained(folder, max_shard_size="2GB")
    byte_level_tokenizer(min(module.config.vocab_size, 6000)).save_pretrained(folder)
    return str(folder)


def save_task(path: Path, size: Size) -> str:
    """Questions of random words, about as long as MMLU's. One in 64 fills most of the context."""
    rng, words = random.Random(0), split_words()["train"]
    with path.open("w") as file:
        for index in range(size.questions + 5):
            length = size.longest_words if index % 64 == 63 else min(rng.randint(20, 120), size.longest_words)
            row = {"question": " ".join(rng.choices(words, k=length)), "choices": rng.sample(words, 4)}
            print(json.dumps(row | {"answer": rng.choice("ABCD")}), file=file)
    return str(path)


def five_shot_set(model: Model, task: str, limit: int) -> EncodedEvalSet:
    loader = TaskLoader(EvalConfig(tasks=[task], base_shots=[5], limit=limit))
    (eval_set,) = loader.eval_sets(loader.tasks(), loader.config.prompts())
    return encode_eval_set(eval_set, model.tokenizer, model.max_length)


@torch.no_grad()
def plain_scores(module: Any, encoded: EncodedEvalSet, batch_size: int = 8) -> np.ndarray:
    """(N, 4) letter log-probabilities from ordinary batches, sorted by length and padded on the right."""
    *identifier, _ = encoded.answers.paths[0]
    rows = [torch.tensor([*item.ids, *identifier], dtype=torch.long) for item in encoded.items]
    order, scores = np.argsort([len(row) for row in rows]), np.empty((len(rows), 4))
    for batch in np.split(order, range(batch_size, len(order), batch_size)):
        ids = torch.nn.utils.rnn.pad_sequence([rows[i] for i in batch], batch_first=True).to(module.device)
        hidden = module.model(input_ids=ids, use_cache=False).last_hidden_state
        last = hidden[range(len(batch)), [len(rows[i]) - 1 for i in batch]]
        logprobs = (last.float() @ module.lm_head.weight.float().T).log_softmax(dim=-1)
        scores[batch] = logprobs[:, [path[-1] for path in encoded.answers.paths[:4]]].cpu().numpy()
    return scores


def accuracy_checks(folder: str, task: str) -> Iterator[Check]:
    """Two bf16 results differ by rounding alone, so each is held against the plain path in fp32."""
    half, exact = (Model(ModelConfig(name=folder, precision=name)) for name in ("bf16", "fp32"))

    def judged(name: str, ours: Any, plain: Any, truth: Any) -> Check:
        errors = [
            np.linalg.norm(each - truth) / np.linalg.norm(truth - truth.mean()) for each in (ours, plain)
        ]
        measured = f"error {errors[0]:.1e}, the plain path's {errors[1]:.1e}"
        return f"bf16 {name}", measured, errors[0] <= 2 * errors[1] + 1e-3

    encoded = five_shot_set(half, task, limit=32)
    ours = score(half.module, half.tokenizer, encoded).letter_logprobs
    yield judged("scores", ours, plain_scores(half.module, encoded), plain_scores(exact.module, encoded))
    for scheme in PAPER_SCHEMES:
        job = job_of(half, scheme, steps=1)
        trainers = (
            JobTrainer(half.module, half.tokenizer, half.budget, [job]).trl_trainer(job),
            stock_trainer(half.module, half.tokenizer, job),
            stock_trainer(exact.module, exact.tokenizer, job),
        )
        gradients = []
        for each in trainers:
            with each as trainer:
                _, by_name = first_batch_gradients(trainer)
                gradients.append(torch.cat([value.flatten() for value in by_name.values()]).cpu().numpy())
        yield judged(f"gradients of {scheme}", *gradients)
    half.release()
    exact.release()


def study_checks(folder: str, task: str, out: Path) -> Iterator[Check]:
    """The shipped recipes, cut short. On a larger card, torch is held to each recipe's limit."""
    overrides = {"model.name": folder, "seeds": 0, "train.max_steps": 2, "wandb.mode": "disabled"}
    overrides["model.device"] = "auto"
    overrides |= {"eval.tasks": [task], "eval.limit": 64, "eval.checkpoint_limit": 0, "eval.final_shots": 5}
    for recipe, limit in MEMORY_LIMITS.items():
        if on_gpu := torch.cuda.is_available():
            total = torch.cuda.get_device_properties().total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, (limit - CONTEXT_BYTES) / total))
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.reset_accumulated_memory_stats()
        rows = lab.study(recipe, overrides, out=out / recipe).rows
        base = next(row["format_prob"] for row in rows if row["shots"] == 5)
        moved = {row["scheme"] for row in rows if row["step"] and row["format_prob"] != base}
        trainings = Run(out / recipe).trainings().values()
        first_losses = [each.log[0]["loss"] for each in trainings if each.scheme.startswith("dpo")]
        sound = moved == set(PAPER_SCHEMES) and all(abs(loss - math.log(2)) < 0.05 for loss in first_losses)
        losses = ", ".join(f"{loss:.3f}" for loss in first_losses)
        yield (
            f"six schemes in {rows[0]['precision']}",
            f"{len(moved)} learnt; first DPO losses {losses}",
            sound,
        )
        if on_gpu:
            peak = torch.cuda.max_memory_allocated() + CONTEXT_BYTES
            ran_out = torch.cuda.memory_stats()["num_ooms"]
            measured = f"{peak / 1e9:.1f} of {limit / 1e9:.0f} GB, and it ran out {ran_out} times"
            yield f"peak memory of {recipe}", measured, not ran_out
            torch.cuda.set_per_process_memory_fraction(1.0)


def speed_checks(folder: str, task: str, size: Size) -> Iterator[Check]:
    """Ratios are reported, never judged. What can fail is the agreement of the results."""
    model = Model(ModelConfig(name=folder, precision="bf16"))
    encoded, module = five_shot_set(model, task, size.questions), model.module
    repeats = 3 if size is FULL else 1
    scoring = race(
        lambda: timed(lambda: score(module, model.tokenizer, encoded).letter_logprobs),
        lambda: timed(lambda: plain_scores(module, encoded)),
        repeats,
    )
    races = {"five-shot scoring against plain batches": scoring}
    for scheme, settings in (("sft-mixed", {}), ("dpo-mixed", {}), ("dpo-mixed", PRECOMPUTED)):
        job = job_of(model, scheme, size.steps)
        races[f"{scheme} step against TRL{' with a precomputed reference' * bool(settings)}"] = race(
            partial(our_step, model, job), partial(stock_step, model, job, **settings), repeats
        )
    for name, each in races.items():
        gap = each.differences.mean()
        ours, peer = (
            f"{lap.seconds:.3f} s in {lap.peak_bytes / 1e9:.1f} GB" for lap in (each.ours, each.peer)
        )
        yield name, f"{ours} against {peer} ({each.ratio:.1f}x); results differ by {gap:.0e}", gap < 0.2


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    size = TINY if parser.parse_args(arguments).tiny else FULL
    if size is FULL and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. For the CPU twin, add --tiny (with make: TINY=1).")
    print(
        f"{torch.cuda.get_device_name() if torch.cuda.is_available() else 'CPU'}, torch {torch.__version__}"
    )
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        task = save_task(folder / "random_words.jsonl", size)
        shallow = save_model(folder / "shallow", size.shape | {"num_hidden_layers": SHALLOW})
        whole = save_model(folder / "whole", size.shape)
        for checks in (
            accuracy_checks(shallow, task),
            study_checks(whole, task, folder),
            speed_checks(whole, task, size),
        ):
            for name, measured, passed in checks:
                print(f"{'ok' if passed else 'FAILED':6} {name}: {measured}", flush=True)
                failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    quieten()
    sys.exit(main(sys.argv[1:]))
