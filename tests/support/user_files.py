"""Small files and recipes as a user would write them, in the working directory."""

from pathlib import Path

import yaml

import alignment_lab as lab


def sums(count, start=0):
    """Questions as a list of dicts."""
    return [
        {
            "question": f"{n} + 1?",
            "choices": [f"{n + 1} m", f"{n + 4} m", f"{n + 7} m"],
            "answer": "ABC"[n % 3],
        }
        for n in range(start, start + count)
    ]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def quiz(name="quiz.csv", count=12, start=0):
    rows = (",".join([each["question"], *each["choices"], each["answer"]]) for each in sums(count, start))
    return write(name, "\n".join(["question,A,B,C,answer", *rows, ""]))


def recipe(model, schemes=("sft-choice",), **blocks):
    content = {
        "model": {"name": str(model)},
        "schemes": list(schemes),
        "data": {"questions": 32},
        "train": {"max_steps": 2, "learning_rate": 0.01},
        "eval": {"tasks": ["word_picking"], "limit": 8, "checkpoint_limit": 0, "base_shots": [0]},
        "wandb": {"mode": "disabled"},
    }
    for block, keys in blocks.items():
        content[block] |= keys
    return write("recipe.yaml", yaml.safe_dump(content))


def questions_scored(results, row=-1):
    """Each question's first line."""
    table = lab.Predictions.load(results.out / results.rows[row]["predictions"]).table
    return {text.partition("\n")[0] for text in table["question"].to_pylist()}
