"""Keeping a model's answers to the fixed questions in the run, so that its calibrators can hold them."""

from collections.abc import Sequence
from pathlib import Path

from alignment_lab import distributed
from alignment_lab.eval.evaluator import Evaluation, score
from alignment_lab.hashing import digest
from alignment_lab.models.probe import Probe
from alignment_lab.storage import stored_json, write_json


def score_with_probes(evaluations: Sequence[Evaluation], label: str) -> None:
    """Score a model, and ask it the fixed questions too. Its weights are not loaded for those alone."""
    all_stored = distributed.on_main(lambda: all(each.is_stored() for each in evaluations))
    score(evaluations, label)
    if not all_stored:
        distributed.on_main(lambda: _store_probes(evaluations))


def _store_probes(evaluations: Sequence[Evaluation]) -> None:
    for path, evaluation in {_path(each): each for each in evaluations}.items():
        if not path.is_file():
            with evaluation.scorer.loaded():
                probe = Probe.of(evaluation.scorer, evaluation.encoded.prompt.format)
            if probe:
                write_json(path, probe.model_dump())


def stored_probe(evaluation: Evaluation) -> Probe | None:
    if not (path := _path(evaluation)).is_file():
        return None
    with stored_json(path) as content:
        return Probe.model_validate(content)


def _path(evaluation: Evaluation) -> Path:
    model = evaluation.fingerprint.only("weights", "precision", "adapter", "tokenizer")
    return evaluation.run.path / "probes" / f"{digest(model.parts, evaluation.encoded.prompt.format)}.json"
