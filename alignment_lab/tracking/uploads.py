"""The files that go to wandb beside the numbers."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alignment_lab.eval.summary import Row
from alignment_lab.report.figures.gallery import drawn_files
from alignment_lab.report.layout import contender_of, task_name
from alignment_lab.report.page import without_questions
from alignment_lab.report.results import CHANGES_FILE, Results
from alignment_lab.storage import read_json

_COLUMNS = ("scheme", "seed", "step", "method", "temperature", "shots", "draw", "format", "style", "n")
_FIGURES = ("accuracy", "confidence", "ece", "ece_normalized", "ece_floor_95", "letter_mass", "format_prob")


def attach_adapter(client: Any, folder: Path, about: dict[str, Any]) -> None:
    """The files are read from where they lie when wandb uploads them, and are not copied."""
    import wandb

    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", client.name)[:80]
    artifact = wandb.Artifact(f"{name}-{client.id}", type="model", metadata=about)
    for path in sorted(folder.resolve().glob("adapter_*")):
        artifact.add_file(str(path), skip_cache=True, policy="immutable")
    client.log_artifact(artifact, aliases=[folder.name])


def uploaded_page(results: Results, questions: bool) -> str:
    page = results.report.read_text(encoding="utf-8")
    return page if questions else without_questions(page)


def attach_summary(client: Any, results: Results, questions: bool) -> None:
    import wandb

    finals = [
        {"name": contender_of(row).name, "task": task_name(row)}
        | {key: row[key] for key in (*_COLUMNS, *_FIGURES) if key in row}
        for row in results.rows
        if row["final"]
    ]
    tables = {"results": finals, "changes": read_json(results.out / CHANGES_FILE)}
    content = {name: _table(records) for name, records in tables.items() if records}
    content |= {
        f"figures/{path.stem}": wandb.Image(str(path))
        for path in drawn_files(results.out / "figures", ".png")
    }
    content["report"] = wandb.Html(uploaded_page(results, questions), inject=False, data_is_not_path=True)
    client.log(content)


def _table(records: Sequence[Row]) -> Any:
    import wandb

    data = [[json.dumps(v) if isinstance(v, dict) else v for v in record.values()] for record in records]
    return wandb.Table(columns=list(records[0]), data=data)
