"""Uploading a run's adapter, tables, images and report."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from alignment_lab.tracking.content import Attachments


def upload(client: Any, attachments: Attachments) -> None:
    """Add the attachments to `client`, which is an open wandb run."""
    import wandb

    if attachments.adapter:
        name = re.sub(r"[^A-Za-z0-9_.-]+", "-", client.name)[:80]
        metadata = dict(attachments.adapter_metadata)
        artifact = wandb.Artifact(f"{name}-{client.id}", type="model", metadata=metadata)
        for path in attachments.adapter_files():
            # With these options wandb reads the file where it lies, and makes no copy of it.
            artifact.add_file(str(path), skip_cache=True, policy="immutable")
        client.log_artifact(artifact, aliases=[attachments.adapter.name])

    media = {name: _table(rows) for name, rows in attachments.tables.items() if rows}
    media |= {f"figures/{path.stem}": wandb.Image(str(path)) for path in attachments.images}
    if attachments.report_html:
        media["report"] = wandb.Html(attachments.report_html, inject=False, data_is_not_path=True)
    if media:
        client.log(media)


def _table(rows: Sequence[Mapping[str, Any]]) -> Any:
    """Build a table with a column for every key that any row has."""
    import wandb

    columns = list(dict.fromkeys(key for row in rows for key in row))
    data = [[_cell(row.get(column)) for column in columns] for row in rows]
    return wandb.Table(columns=columns, data=data, allow_mixed_types=True)


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, dict) else value
