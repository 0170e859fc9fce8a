"""Time whole commands on large inputs, with a model so small that they show what everything else costs."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stand_ins import random_network
from transformers import AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EVAL = "eval --model model --data {data} --task"
STUDY = "study llama-7b model.name=model eval.data={data} eval.tasks=mmlu wandb.mode=disabled --out study"
COMMANDS = {
    "All of MMLU, five-shot": f"{EVAL} mmlu --shots 5",
    "All of MMLU, zero-shot in the chat style": f"{EVAL} mmlu --style chat",
    "2,000 IMDB reviews, five-shot": f"{EVAL} imdb --shots 5 --limit 2000",
    "2,000 questions of ten options": f"{EVAL} mmlu_pro --limit 2000",
    "100,000 generated questions for six schemes": "data quickstart data.questions=100000 --out data",
    "Calibrating on all of MMLU": "calibrate --model model --base model --data {data} --task mmlu",
    "A dry run of llama-7b": f"{STUDY} --dry-run",
}


def run(command: str, folder: str) -> tuple[float, float]:
    """Seconds, and the peak in bytes."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        program = [sys.executable, "-m", "alignment_lab", *shlex.split(command)]
        _, status, usage = os.wait4(
            subprocess.Popen(program, cwd=folder, stdout=output, stderr=output).pid, 0
        )
        if status:
            output.seek(0)
            raise SystemExit(f"{command} failed:\n{output.read()}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the files of mmlu, mmlu_pro and imdb")
    data = shlex.quote(str(parser.parse_args().data.resolve()))
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
        tokenizer.save_pretrained(f"{folder}/model")
        random_network(vocab_size=len(tokenizer)).save_pretrained(f"{folder}/model")
        print("| Input | Time | Peak memory |\n| --- | ---: | ---: |")
        for name, command in COMMANDS.items():
            seconds, peak = run(command.format(data=data), folder)
            print(f"| {name} | {seconds:.0f} s | {peak / 1e9:.1f} GB |", flush=True)
