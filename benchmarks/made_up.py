"""Run directories with made-up scores, for what reads runs and needs no model."""

import html
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa
from scipy.special import log_softmax, softmax

import alignment_lab as lab
from alignment_lab.calibration.assessment import StoredCalibration, StoredCase, assess
from alignment_lab.calibration.calibrator import MeantFor
from alignment_lab.calibration.stored import read_results
from alignment_lab.config.prompt import PromptConfig
from alignment_lab.eval.compare import analyse
from alignment_lab.eval.measures import measure_scores
from alignment_lab.eval.predictions import Predictions, PredictionsFile
from alignment_lab.eval.results import Result, record
from alignment_lab.hashing import digest
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.run import Run

HOSTILE = '<img src="x" onerror="alert(1)"><script>document.title="run"</script> & $\\nonsense{$'
TRAINING = {"scheme": "made up", "train.learning_rate": 1e-4}


@cache
def world(n):
    """Logits, and answers on which they are calibrated. The first rows are the same for any n."""
    logits = 1.5 * np.random.default_rng(0).normal(size=(n, 4))
    chances = np.random.default_rng(1).random((n, 1))
    return logits, (chances > softmax(logits, axis=1).cumsum(axis=1)).sum(axis=1)


def scored(
    run, who, sharpness=1.0, *, step=0, n=200, only=None, final=True, mass=1.0, identifier=0.5,
    text="Question", preamble="", answers=None, model="m", weights="w", precision="fp32", task="quiz",
    partial="", n_trained=0, skipped=(), shortened=0, **prompt,
):  # fmt: skip
    """Store the scores of a model whose logits are `sharpness` times the calibrated ones."""
    logits, right = world(n)
    answers, prompt = right if answers is None else answers, PromptConfig(**prompt)
    table = pa.table(
        {
            "id": [f"q{i}" for i in range(n)],
            "subject": [("odd", "even")[i % 2 == 0] for i in range(n)],
            "question": [f"{text} {i}" for i in range(n)],
            "prompt": [f"{preamble}{prompt.shots} {prompt.draw} {text} {i}" for i in range(n)],
            "options": [["w", "x", "y", text]] * n,
            "answer": answers,
            "shots_used": [0] * shortened + [prompt.shots] * (n - shortened),
            "letter_logprobs": (log_softmax(sharpness * logits, axis=1) + np.log(mass)).tolist(),
            "format_logprob": pa.array(
                [None if prompt.format == "bare" else np.log(identifier)] * n, pa.float64()
            ),
            "instead_of_identifier": pa.nulls(n, pa.string()),
            "instead_of_letter": pa.nulls(n, pa.string()),
        }
    )
    table = table if only is None else table.take(list(only))
    questions = digest(n, str(only), text, np.asarray(answers).tolist())
    adapter = digest(who.label, step, sharpness) if step != 0 else None
    parts = {"weights": weights, "precision": precision, "adapter": adapter, "questions": questions}
    parts["prompts"] = digest(questions, preamble, str(prompt))
    who = replace(who, model=model, step=step)
    path = run.predictions_file(who, task, digest(parts, sharpness, mass))
    predictions = Predictions(
        table, who, task, prompt, Fingerprint(parts), partial, n_trained, tuple(skipped)
    )
    predictions.save(path)
    base = None if final else measure_scores(predictions.scores, intervals=False)
    return Result.of(
        predictions, PredictionsFile(run.path, path.relative_to(run.path).as_posix()), final=final, base=base
    )


class MadeUp:
    """A run directory that is filled model by model. `common` holds options of `scored` for all of them."""

    def __init__(self, path, kind="study", config=None, **common):
        self.run, self.path, self.config, self.common = Run(path, kind), path, config or {}, common
        self.run.begin("alignment-lab study made-up", recipe={"schemes": ["made-up"]})

    def add(self, who, *rows):
        """Each of `rows` is the options of `scored`."""
        results = [scored(self.run, who, **(self.common | options)) for options in rows or [{}]]
        record(self.run, results[-1].model, self.config, results)
        return self

    def base(self, *rows, variant=None):
        alias = self.common.get("model", "m") if self.run.kind == "eval" else None
        return self.add(ModelRef("m", variant=variant or {}, alias=alias), *rows)

    def stage(self, family, stage, *rows, first="pre-trained"):
        parent = None if stage == first else ModelRef("m", family=family, stage=first)
        return self.add(ModelRef("m", family=family, stage=stage, parent=parent), *rows)

    def scheme(self, name, sharpness, seed=0, step=8, variant=None, training=TRAINING, **options):
        return self.add(
            self._trained(name, seed, variant, training), {"sharpness": sharpness, "step": step, **options}
        )

    def trained(self, name, steps, seed=0, variant=None, rate=0.1, subset=range(150, 110, -1)):
        """A scheme that sharpens by `rate` each step. All but its last checkpoint answer `subset`."""
        rows = [
            {"sharpness": 1 + rate * step, "step": step, "identifier": 1 - 0.5 / (1 + step)} for step in steps
        ]
        early = [row | {"only": subset, "final": False} for row in rows[:-1]]
        return self.add(self._trained(name, seed, variant, TRAINING), *early, rows[-1])

    def calibrated(self, methods=("none", "temperature", "kde", "base-kl"), **options):
        """Calibrate a model that is three times too sharp, on two draws of examples."""

        def file(sharpness, **more):
            return scored(self.run, ModelRef("m"), sharpness, **(self.common | more)).file.name

        draws = [range(40), range(40, 80)]
        aligned = [file(3, only=draw) for draw in draws]
        about = {"model": "chat", "weights": "w", "adapter": None, "precision": "fp32", "task": "quiz"}
        prompt = {"topic": "", "format": "paren", "style": "plain", "shots": 0, "demonstrations": {}}
        case = StoredCase(
            meant_for=MeantFor(**about, **prompt),
            scored=file(3, **options),
            base_scored=file(1),
            labelled=aligned,
            matched=aligned,
            base_matched=[file(1, only=draw) for draw in draws],
            examples=[{"": []}] * len(draws),
            unlabelled=None,
        )
        assess(self.run, StoredCalibration(options={}, methods=list(methods), cases=[case]), methods)
        return self

    def _trained(self, name, seed, variant, training):
        variant = variant or {}
        parent = ModelRef(
            "m", variant={key: value for key, value in variant.items() if key.startswith("model.")}
        )
        return ModelRef(
            "m", name, seed, variant, parent=parent, training=Fingerprint(training | variant | {"seed": seed})
        )


def analysed(path):
    return analyse(read_results(Run(path)))


def page_of(path, monkeypatch):
    """The words of a run's report.html. Its figures are left empty, which is much quicker."""
    monkeypatch.setattr(
        "alignment_lab.report.drawing.save", lambda _, paths: [each.touch() for each in paths]
    )
    page = lab.write_report(path).report.read_text().partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())
