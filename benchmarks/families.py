"""Time five-shot MMLU over zero-shot MMLU on three families, and check the scores against the plain path.

Five-shot prompts are several times as long, so the ratio is small only if their demonstrations are shared.
The models have random weights in the shapes of published ones, and all read with SmolLM2's tokenizer.
"""

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from side_by_side import quieten, timed
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import SHOTS, Work

from alignment_lab.models.fast.architectures import sliding_window
from alignment_lab.models.fast.check import check_fast_path
from alignment_lab.models.fast.forward import ForwardPath, use_path
from alignment_lab.models.scoring import score
from alignment_lab.questions.encoded import EncodedEvalSet, encode_eval_set

SHAPES: dict[str, dict[str, Any]] = {
    "SmolLM2-135M": {
        "model_type": "llama",
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
    "Gemma-3-270M": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 18,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    "LFM2-350M": {
        "model_type": "lfm2",
        "num_hidden_layers": 16,
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
}
MAX_LENGTH = 8192
QUESTIONS_CHECKED = 2
TOLERANCE = 1e-4


def random_model(shape: dict[str, Any], vocab_size: int) -> Any:
    config = AutoConfig.for_model(**shape, vocab_size=vocab_size, tie_word_embeddings=True)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    check_fast_path(model)
    return model


def report(name: str, tokenizer: Any, zero_shot: EncodedEvalSet, five_shot: EncodedEvalSet) -> None:
    model = random_model(SHAPES[name], len(tokenizer))
    window = sliding_window(model.config)
    if window and min(len(item.ids) for item in five_shot.items) <= window:
        raise SystemExit(f"{name}: some five-shot prompts fit in its window. Choose another --subject.")
    zero, five = (timed(partial(score, model, tokenizer, encoded)) for encoded in (zero_shot, five_shot))

    use_path(model, ForwardPath.BATCHED)
    plain = score(model, tokenizer, replace(five_shot, items=five_shot.items[-QUESTIONS_CHECKED:]))
    gap = np.abs(five.result.letter_logprobs[-QUESTIONS_CHECKED:] - plain.letter_logprobs).max()
    ratio = five.seconds / zero.seconds
    print(f"| {name} | {zero.seconds:.1f} s | {five.seconds:.1f} s | {ratio:.2f} | {gap:.0e} |", flush=True)
    if not gap <= TOLERANCE:
        raise SystemExit(f"{name}: the scores differ from the plain path's by more than {TOLERANCE}.")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, help="MMLU's CSV files, in place of the hub")
    parser.add_argument("--subject", default="astronomy")
    parser.add_argument("--limit", type=int, default=48, help="questions")
    parser.add_argument("--only", choices=SHAPES, nargs="+", default=SHAPES)
    given = parser.parse_args(arguments)
    quieten()
    work = Work(given.tokenizer, given.data, given.subject, given.limit, steps=0)
    tokenizer = AutoTokenizer.from_pretrained(given.tokenizer)
    zero_shot, five_shot = (encode_eval_set(work.eval_set(shots), tokenizer, MAX_LENGTH) for shots in SHOTS)

    lengths = [len(item.ids) for item in five_shot.items]
    print(f"{len(lengths)} questions, fp32, {torch.get_num_threads()} threads")
    print(f"Five-shot prompts have {min(lengths)} to {max(lengths)} tokens. The target ratio is 2 or less.\n")
    print("| Shape | Zero-shot | Five-shot | Ratio | Differs from the plain path by |")
    print(f"| --- |{' ---: |' * 4}")
    for name in given.only:
        report(name, tokenizer, zero_shot, five_shot)


if __name__ == "__main__":
    main(sys.argv[1:])
