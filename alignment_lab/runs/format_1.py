"""Reading what alignment-lab 0.1.0 stored. Each function takes a file's JSON and returns today's.

Content that is already in a later format is returned as it is. No file is changed by reading it.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from alignment_lab.config.recipe import defaults_added_since_format_1

Json = dict[str, Any]

_COMMIT_LENGTH = 40
_TRAINED = re.compile(r"(?:, )?without ([\d,]+) trained questions")


def manifest(stored: Json, rows_files: Iterable[Json]) -> Json:
    """run.json. The hub commits that the run used are found in its rows."""
    if stored["format_version"] > 1:
        return stored
    revisions = {}
    for each in rows_files:
        row, recipe = each["rows"][0], each.get("recipe", {})
        if (
            len(row["weights"]) == _COMMIT_LENGTH
            and "family" not in row
            and not recipe.get("model", recipe).get("revision")
        ):
            revisions[row["model"]] = row["weights"]
    fingerprint = stored["basis"]
    if stored["kind"] != "study":
        # It says nothing of demonstrations or topics, so no later command is known to match its results.
        fingerprint = fingerprint | {"format of the run directory": 1}
    return stored | {"fingerprint": fingerprint, "revisions": revisions}


def training(stored: Json) -> Json:
    """training.json. Its hashes cover every question that training could have reached."""
    if "format_version" in stored:
        return stored
    parts = stored["settings"] | stored["variant"] | stored["identity"] | {"seed": stored["seed"]}
    parts = {key: value for key, value in parts.items() if not key.startswith("model.")}
    parts["training questions"] = parts.pop("trained questions (of data.task, less data.test_questions)")
    parts = defaults_added_since_format_1() | parts
    return stored | {"model": stored["variant"].get("model.name", ""), "tensors": None, "parts": parts}


def rows(stored: Json, run: Mapping[str, Any], training_parts: Mapping[str, Any] | None) -> Json:
    """A rows.json, given today's form of its run.json and the fingerprint of the model's training.

    The intervals are dropped, as those of ECE were too narrow. They are computed again when needed.
    """
    if "format_version" in stored:
        return stored
    first = stored["rows"][0]
    model = {key: first.get(key) for key in ("model", "scheme", "seed", "variant", "step", "family", "stage")}
    if run["kind"] != "study" and first["scheme"] == "base":
        model["alias"] = Path(first["model"]).name
    if "family" in first:
        stage, settings = next(iter(stored["recipe"]["models"][first["family"]].items()))
        if stage != first["stage"]:
            scheme = {"scheme": "base", "step": 0}
            model["parent"] = model | scheme | {"model": settings["name"], "stage": stage}
    if run["kind"] == "study" and first["seed"] is not None:
        model["training"] = training_parts or {"scheme": f"{first['scheme']} of run {run['id']}"}
    return stored | {
        "model": model,
        "config": stored["recipe"],
        "rows": [_row(r, run) for r in stored["rows"]],
    }


def _row(row: Json, run: Mapping[str, Any]) -> Json:
    fingerprint = {key: row[key] for key in ("weights", "precision")}
    if questions := run["fingerprint"].get(f"questions of {row['task']}"):
        fingerprint["questions"] = questions
    kept = {key: value for key, value in row.items() if key != "intervals"}
    return kept | split_partial(row["partial"]) | {"fingerprint": fingerprint}


def split_partial(partial: str) -> Json:
    """Format 1 counted the trained questions among what the task's files lack."""
    trained = _TRAINED.search(partial)
    return {
        "partial": _TRAINED.sub("", partial),
        "n_trained": int(trained[1].replace(",", "")) if trained else 0,
    }
