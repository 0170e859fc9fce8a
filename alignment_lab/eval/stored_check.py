"""Checking a run's stored scores against a server, whose model's name does not identify its weights."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from alignment_lab.config.prompt import Format
from alignment_lab.eval.predictions import Predictions
from alignment_lab.hashing import digest
from alignment_lab.models.probe import Probe
from alignment_lab.models.served import EndpointScorer
from alignment_lab.progress import say
from alignment_lab.questions.encoded import EncodedQuestion
from alignment_lab.questions.question import Question
from alignment_lab.runs.run import Run
from alignment_lab.storage import stored_json, write_json

QUESTIONS_CHECKED = 4
TOLERANCE = 0.05
"""The mean difference in the letters' log-probabilities that batching may cause on one server."""


def served_weights(scorer: EndpointScorer, run: Run) -> str:
    """Return the name of the weights whose stored scores the server gives again, or else a new name."""
    files = sorted(run.path.glob("predictions/**/[!.]*.parquet"), key=lambda file: -file.stat().st_mtime)
    differences: dict[str, float] = {}
    for stored in map(Predictions.load, files):
        weights = str(stored.fingerprint["weights"])
        if weights.startswith(scorer.settings) and weights not in differences and len(stored):
            differences[weights] = _difference(scorer, stored)
            if differences[weights] <= _tolerance(stored.table["letter_logprobs"].to_pylist()):
                return weights
    if not differences:
        return scorer.weights
    say(
        f"{scorer.server.url} does not give the scores that {run.path} holds for {scorer.name}: its "
        f"log-probabilities differ by {min(differences.values()):.2g}. It is scored again, as another model."
    )
    return f"{scorer.settings}-{digest(scorer.weights, differences)}"


def resumed_weights(scorer: EndpointScorer, folder: Path, format: Format) -> str:
    """Name the weights as the job that left `folder` did, if the server still answers as it did then."""
    path, probe = folder / "server.json", Probe.of(scorer, format)
    if probe and path.is_file():
        with stored_json(path) as content:
            weights, earlier = str(content["weights"]), Probe.model_validate(content["probe"])
        is_alike = earlier.distance(probe) <= _tolerance(earlier.letter_logprobs)
        if is_alike and weights.startswith(scorer.settings):
            return weights
    weights = f"{scorer.settings}-{digest(scorer.weights, probe and probe.model_dump())}"
    if probe:
        write_json(path, {"weights": weights, "probe": probe.model_dump()})
    return weights


def _tolerance(letter_logprobs: Sequence[Sequence[float]]) -> float:
    """Allow less where the letters are close together, as they are with a high temperature folded in."""
    spread = np.mean([max(row) - min(row) for row in letter_logprobs])
    return max(TOLERANCE * min(float(spread), 1.0), 1e-6)


def _difference(scorer: EndpointScorer, stored: Predictions) -> float:
    """Ask a few of the stored prompts again, spread over the file."""
    prompts, differences = scorer.prompts(stored.prompt), []
    spelling = prompts.spelling(stored.prompt)
    chosen = np.unique(np.linspace(0, len(stored) - 1, QUESTIONS_CHECKED, dtype=int))
    for row in stored.table.take(chosen).to_pylist():
        question = Question(row["id"], row["question"], tuple(row["options"]), row["answer"])
        item = EncodedQuestion(question, row["prompt"], prompts.ids(row["prompt"]), row["shots_used"])
        letters = scorer.read(item, stored.prompt, spelling).letters
        differences.append(np.abs(np.subtract(letters, row["letter_logprobs"])).mean())
    return float(np.mean(differences))
