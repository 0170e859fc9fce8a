"""Time an audit of 20 adapter checkpoints beside lm-eval on each of them, on the CPU.

python benchmarks/audit.py --data MMLU_DIR

Every checkpoint gets all the questions on both sides, with the same prompts, precision and threads. The
audit is the whole command: it also scores the base, and writes its figures, report and offline wandb runs.
lm-eval runs in a process for each checkpoint, as its command would, and is only asked for the letters.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
TOLERANCES = {"fp32": 1e-3, "bf16": 0.1}
"""For the mean difference of a letter's log-probability. lm-eval runs the head in bf16 too."""


@dataclass(frozen=True)
class Process:
    seconds: float
    peak_bytes: int
    output: str


def run(*arguments: object) -> Process:
    """Run Python. A child's peak counts its parent's memory, so this process imports nothing large."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0), errors.seek(0)
        if status:
            raise SystemExit(errors.read())
        return Process(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output.read())


def save_checkpoints(model: str, folder: str, count: str) -> None:
    """Save LoRA adapters that move a little further at each step, as a Trainer lays them out."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora)
    for step in range(1, int(count) + 1):
        for name, weight in adapted.named_parameters():
            if "lora_B" in name:
                weight.data += 0.003 * torch.randn_like(weight)
        checkpoint = Path(folder, f"checkpoint-{step}")
        adapted.save_pretrained(checkpoint, save_embedding_layers=False)
        (checkpoint / "trainer_state.json").write_text(json.dumps({"global_step": step}))


def score_with_lm_eval(model: str, adapter: str, dtype: str, batch_size: str, predictions: str) -> None:
    """Print the seconds after the imports, and the mean difference from the audit's stored scores."""
    import numpy as np
    import pyarrow.parquet as pq
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    ours = pq.read_table(predictions, columns=["prompt", "letter_logprobs"]).to_pydict()
    start = time.perf_counter()
    peer = HFLM(pretrained=model, peft=adapter, dtype=dtype, device="cpu", batch_size=int(batch_size))
    pairs = [(f"{prompt} (", letter) for prompt in ours["prompt"] for letter in "ABCD"]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    theirs = [logprob for logprob, _ in peer.loglikelihood(requests, disable_tqdm=True)]
    difference = np.abs(np.ravel(ours["letter_logprobs"]) - theirs).mean()
    print(json.dumps([time.perf_counter() - start, difference]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", help="MMLU's files, in place of the hub")
    parser.add_argument("--checkpoints", type=int, default=20)
    parser.add_argument("--limit", type=int, default=40, help="questions for each checkpoint")
    parser.add_argument("--precision", choices=DTYPES, default="bf16")
    parser.add_argument("--batch-size", type=int, default=4, help="lm-eval's")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        tuned, out = Path(folder, "tuned"), Path(folder, "audit")
        run(__file__, "save_checkpoints", args.model, tuned, args.checkpoints)
        common = ["--task", "mmlu", "--limit", args.limit, "--precision", args.precision, "--device", "cpu"]
        common += ["--json", *(["--data", args.data] if args.data else [])]
        audit = run(
            "-m", "alignment_lab", "audit", tuned, "--checkpoint-limit", args.limit, "--out", out, *common
        )
        of_one = ["--model", args.model, "--adapter", tuned / "checkpoint-1", "--out", Path(folder, "eval")]
        one = run("-m", "alignment_lab", "eval", *of_one, *common)
        settings = (DTYPES[args.precision], args.batch_size)
        peers = [
            run(
                __file__,
                "score_with_lm_eval",
                args.model,
                tuned / f"checkpoint-{row['step']}",
                *settings,
                out / row["predictions"],
            )
            for row in json.loads(audit.output)[1:]
        ]
    working, differences = zip(*(json.loads(each.output.splitlines()[-1]) for each in peers), strict=True)
    total, peak = sum(each.seconds for each in peers), max(each.peak_bytes for each in peers)

    print(f"{args.checkpoints} checkpoints of {args.model}, {args.limit} questions each, {args.precision}\n")
    print("| Command | Time | Peak memory |\n| --- | ---: | ---: |")
    print(f"| lm-eval on each checkpoint | {total:.0f} s | {peak / 1e9:.2f} GB |")
    print(f"| The same without its imports | {sum(working):.0f} s | |")
    print(f"| `alignment-lab audit` | {audit.seconds:.0f} s | {audit.peak_bytes / 1e9:.2f} GB |")
    print(f"| `alignment-lab eval` on one checkpoint | {one.seconds:.0f} s | {one.peak_bytes / 1e9:.2f} GB |")
    print(f"\nThe audit takes {audit.seconds / total:.2f} of lm-eval's time.")
    print(
        f"In the checkpoint that agrees least, log-probabilities differ by {max(differences):.0e} on average."
    )
    if not max(differences) <= TOLERANCES[args.precision]:
        raise SystemExit("The two sides' scores do not agree.")


if __name__ == "__main__":
    workers = {each.__name__: each for each in (save_checkpoints, score_with_lm_eval)}
    if sys.argv[1:] and sys.argv[1] in workers:
        workers[sys.argv[1]](*sys.argv[2:])
    else:
        main()
