"""Run directories with made-up scores, for what reads runs and needs no model."""

from functools import cache

import numpy as np
import pyarrow as pa
from scipy.special import log_softmax, softmax

from alignment_lab.contenders import Checkpoint, Contender, Entry
from alignment_lab.eval.predictions import Predictions
from alignment_lab.eval.summary import summarize
from alignment_lab.hashing import digest
from alignment_lab.runs import Run

HOSTILE = '<img src="x" onerror="alert(1)"><script>document.title="run"</script> & $\\nonsense{$'
RECIPE = {"train": {"learning_rate": 1e-4}, "eval": {"limit": None}}


@cache
def world(n):
    """Logits, and answers on which they are calibrated. The first rows are the same for any n."""
    logits = 1.5 * np.random.default_rng(0).normal(size=(n, 4))
    chances = np.random.default_rng(1).random((n, 1))
    return logits, (chances > softmax(logits, axis=1).cumsum(axis=1)).sum(axis=1)


def scored(
    run,
    who,
    sharpness=1.0,
    *,
    step=0,
    n=200,
    only=None,
    final=True,
    mass=1.0,
    identifier=0.5,
    text="Question",
    preamble="",
    answers=None,
    **about,
):
    """Store the scores of a model whose logits are `sharpness` times the calibrated ones."""
    logits, right = world(n)
    answers = right if answers is None else answers
    about = {
        "model": "m", **who.labels(), "step": step, "precision": "fp32", "weights": "w", "task": "quiz",
        "shots": 0, "format": "paren", "style": "plain", "demonstrations": "own", "draw": 0, "partial": "",
        "skipped": [],
    } | about  # fmt: skip
    table = pa.table(
        {
            "id": [f"q{i}" for i in range(n)],
            "subject": [("odd", "even")[i % 2 == 0] for i in range(n)],
            "question": [f"{text} {i}" for i in range(n)],
            "prompt": [f"{preamble}{about['shots']} {about['draw']} {text} {i}" for i in range(n)],
            "options": [["w", "x", "y", text]] * n,
            "answer": answers,
            "shots_used": [about["shots"]] * n,
            "letter_logprobs": (log_softmax(sharpness * logits, axis=1) + np.log(mass)).tolist(),
            "format_logprob": pa.array(
                [None if about["format"] == "bare" else np.log(identifier)] * n, pa.float64()
            ),
            "instead_of_identifier": pa.nulls(n, pa.string()),
            "instead_of_letter": pa.nulls(n, pa.string()),
        }
    )
    table = table if only is None else table.take(list(only))
    key = digest(about, sharpness, mass, n, str(only), text, preamble, np.asarray(answers).tolist())
    path = run.predictions_file(Checkpoint(who, step), about["task"], key)
    predictions = Predictions(table, about | {"predictions": path.relative_to(run.path).as_posix()})
    predictions.save(path)
    return summarize(predictions) | {"final": final}


class MadeUp:
    def __init__(self, path, kind="study", **common):
        self.run, self.path, self.common = Run(path, kind), path, common
        self.run.begin("alignment-lab study made-up", {"schemes": ["made-up"]})

    def add(self, who, *rows, recipe=RECIPE):
        """Each of `rows` is the options of `scored`."""
        made = [scored(self.run, who, **(self.common | options)) for options in rows or [{}]]
        self.run.record_entry(Entry(who, recipe, made))
        return self

    def base(self, *rows):
        return self.add(Contender(), *rows)

    def scheme(self, name, sharpness, seed=0, step=8, variant=None, recipe=RECIPE, **options):
        row = {"sharpness": sharpness, "step": step, **options}
        return self.add(Contender(name, seed, variant or {}), row, recipe=recipe)

    def trained(self, name, steps, seed=0, variant=None, rate=0.1, subset=range(150, 110, -1)):
        """A scheme that sharpens by `rate` each step. All but its last checkpoint answer `subset`."""
        rows = [
            {"sharpness": 1 + rate * step, "step": step, "identifier": 1 - 0.5 / (1 + step)} for step in steps
        ]
        early = [row | {"only": subset, "final": False} for row in rows[:-1]]
        return self.add(Contender(name, seed, variant or {}), *early, rows[-1])
