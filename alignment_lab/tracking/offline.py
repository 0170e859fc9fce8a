"""Writing a run to disk, for `wandb sync` to upload later."""

import os
import shutil

from alignment_lab.hashing import digest
from alignment_lab.storage import write_text
from alignment_lab.tracking.client import Destination, start_run
from alignment_lab.tracking.content import RunContent
from alignment_lab.tracking.uploads import upload


def write_offline(destination: Destination, content: RunContent) -> None:
    """Write the whole run in place of its earlier copy, unless that copy is up to date.

    wandb cannot reopen an offline run to add to it.
    """
    run_id = destination.run_id(content.spec)
    copies = list(destination.root.glob(f"wandb/offline-run-*-{run_id}"))
    adapter_paths = [str(path) for path in content.attachments.adapter_files()]  # the copy refers to these
    wanted = digest(
        content.digest(), adapter_paths, destination.project, destination.entity, destination.group
    )
    written = destination.state_file(f"{run_id}.offline")
    if len(copies) == 1 and written.is_file() and written.read_bytes() == wanted.encode():
        return

    written.unlink(missing_ok=True)
    for copy in copies:
        shutil.rmtree(copy)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # or wandb reports its usage even when offline
    client = start_run(destination, content.spec, run_id, online=False)
    try:
        for point in content.points:
            client.log({"step": point.step, **point.metrics()})
        client.summary.update(content.last_values())
        upload(client, content.attachments)
    except BaseException:
        client.finish(exit_code=1)
        raise
    client.finish()
    write_text(written, wanted)
