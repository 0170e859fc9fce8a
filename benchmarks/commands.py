"""Time whole commands, from the command line and from Python, on a small and a large input.

The model is a random two-layer Llama with SmolLM2's tokenizer, so the times show what all else costs.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import alignment_lab.models.loading

# isort: split
from peft import LoraConfig, get_peft_model
from side_by_side import Lap, apart, command_lap, timed
from stand_ins import random_network
from transformers import AutoTokenizer, TrainerState

import alignment_lab as lab
from alignment_lab import bundled

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALIBRATOR = "repair/calibrators/made-up-100-0shot-paren-plain-constant.json"
SMALL, ALL_OF_MMLU, MANY = 100, 14_042, 100_000
CHECKPOINTS = 4


@dataclass(frozen=True)
class Command:
    name: str
    keywords: Callable[[int], dict[str, Any]]
    """Those of the Python function, for an input of a given size."""
    sizes: tuple[int, ...]

    def in_shell(self, size: int, out: str) -> Lap:
        arguments = [self.name]
        for key, value in (self.keywords(size) | {"out": out}).items():
            flag = [] if key == "path" else [f"--{key.replace('_', '-')}"]
            arguments += flag if value is True else [*flag, str(value)]
        return command_lap(*arguments)

    def in_python(self, size: int, out: str) -> Lap:
        function = getattr(lab, "evaluate" if self.name == "eval" else self.name)
        return apart(_call, partial(function, **self.keywords(size), out=out), Path.cwd())


def _call(function: Callable[[], Any], folder: Path) -> Lap:
    with contextlib.chdir(folder):
        return timed(lambda: function() and None)


def commands(data: Path | None) -> dict[str, Command]:
    mmlu = {"task": "mmlu"} | ({"data": data} if data else {})
    plain, tuned = {"model": "model"} | mmlu, {"path": "tuned"} | mmlu
    fitted = {"model": "model", "calibrator": CALIBRATOR}
    sizes = SMALL, ALL_OF_MMLU
    return {
        "eval --shots 5": Command("eval", lambda n: plain | {"limit": n, "shots": 5}, sizes),
        "eval --rotate": Command("eval", lambda n: plain | {"limit": n, "rotate": True}, sizes),
        "eval --generate": Command("eval", lambda n: plain | {"limit": n, "generate": True}, (SMALL, 2000)),
        "audit": Command("audit", lambda n: tuned | {"limit": n}, sizes),
        "audit --locate": Command("audit", lambda n: tuned | {"limit": n, "locate": True}, (SMALL, 2000)),
        "calibrate --labelled": Command(
            "calibrate", lambda n: plain | {"limit": SMALL, "labelled": made_up(n)}, (SMALL, MANY)
        ),
        "calibrate --examples": Command(
            "calibrate", lambda n: plain | {"limit": SMALL, "examples": n}, (5, 64)
        ),
        "predict": Command("predict", lambda n: fitted | {"questions": made_up(n)}, (SMALL, MANY)),
        "export": Command("export", lambda _: fitted, (1,)),
    }


def made_up(count: int) -> Path:
    """Write a file of distinct questions, of about 50 tokens each."""
    path, rng = Path(f"made-up-{count}.jsonl"), random.Random(count)
    words = (bundled.DATA_GEN / "words.txt").read_text().split()
    rows = (
        {
            "question": " ".join(rng.sample(words, 20)),
            "choices": rng.sample(words, 4),
            "answer": rng.choice("ABCD"),
        }
        for _ in range(count)
    )
    if not path.is_file():
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prepare() -> None:
    """Save a model, a fine-tune's checkpoints and a calibrator in the current folder."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained("model")
    network = random_network(vocab_size=len(tokenizer))
    network.save_pretrained("model")
    network.name_or_path = "model"
    adapted = get_peft_model(network, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    for step in range(1, CHECKPOINTS + 1):
        for name, weight in adapted.named_parameters():
            weight.data *= 1.1 if "lora_B" in name else 1
        adapted.save_pretrained(f"tuned/checkpoint-{step}")
        TrainerState(global_step=step).save_to_json(f"tuned/checkpoint-{step}/trainer_state.json")
    lab.calibrate("model", made_up(SMALL), methods="constant", out="repair")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="MMLU's CSV files, in place of the hub")
    parser.add_argument("--only", nargs="+", choices=commands(None), default=commands(None))
    given = parser.parse_args(arguments)
    chosen = commands(given.data and given.data.resolve())
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        apart(_call, prepare, Path(folder))
        print("| Command | Size | Command line | Its peak memory | Python, after its imports |")
        print(f"| --- |{' ---: |' * 4}")
        for name in given.only:
            for size in chosen[name].sizes:
                out = f"{name.replace(' ', '')}-{size}{'.jsonl' * (name == 'predict')}"
                shell, python = chosen[name].in_shell(size, out), chosen[name].in_python(size, f"again-{out}")
                cells = f"{shell.seconds:.1f} s | {shell.peak_bytes / 1e9:.1f} GB | {python.seconds:.1f} s"
                print(f"| `{name}` | {size:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
