"""A folder of made-up data in its publishers' layouts, for the experiments' scripts."""

import json


def write_data(folder):
    def lines(name, rows):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(
            "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)
        )

    for split, numbers in {"test": range(12), "dev": range(20, 25), "val": range(100, 112)}.items():
        lines(f"mmlu/{split}/anatomy_{split}.csv", (f"{n}?,a{n},b,c,d,{'ABCD'[n % 4]}" for n in numbers))
    for split, numbers in {"train": range(20), "test": range(15, 90)}.items():
        lines(f"dolly/{split}.jsonl", ({"prompt": f"{n}?", "completion": "Yes."} for n in numbers))
    pairs = ({"prompt": f"{n % 200}?", "chosen": "Do.", "rejected": "No!!"} for n in range(220))
    lines("preferences/politeness.jsonl", pairs)
    for split, numbers in {"train": range(20), "validation": range(15, 230)}.items():
        choices = {"text": list("vwxyz"), "label": list("ABCDE")}
        rows = ({"id": str(n), "question": f"{n}?", "choices": choices, "answerKey": "B"} for n in numbers)
        lines(f"commonsense_qa/{split}.jsonl", rows)
    return folder
