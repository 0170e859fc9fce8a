"""Starting wandb runs: where they go, under which names, and with what left out."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment_lab import distributed
from alignment_lab.config.recipe import WandbConfig
from alignment_lab.errors import LabError
from alignment_lab.runs import Run

MODES = ("offline", "online", "disabled")


@dataclass(frozen=True)
class Destination:
    mode: Any
    """One of MODES."""
    project: str
    entity: str | None
    group: str
    root: Path
    """wandb keeps its files in a folder wandb/ below this."""

    @classmethod
    def of(cls, settings: WandbConfig, run: Run) -> "Destination":
        """The recipe comes before the environment. Fails if the runs are to be online and cannot be."""
        mode = settings.mode or os.environ.get("WANDB_MODE") or "offline"
        if mode not in MODES:
            raise LabError(f"WANDB_MODE is '{mode}'. Set it to offline, online or disabled.")
        if not distributed.is_main():
            mode = "disabled"
        if mode == "online":
            _require_login()
        return cls(
            mode,
            settings.project or os.environ.get("WANDB_PROJECT") or "alignment-lab",
            settings.entity or os.environ.get("WANDB_ENTITY") or None,
            os.environ.get("WANDB_RUN_GROUP") or "",
            Path(os.environ.get("WANDB_DIR") or run.path).expanduser(),
        )

    def offline_copies(self, run_id: str) -> list[Path]:
        return sorted(self.root.glob(f"wandb/offline-run-*-{run_id}"))

    def start(self, run_id: str, name: str, job_type: str, config: Mapping[str, Any]) -> Any:
        if self.mode == "offline":  # wandb's service would otherwise report its own errors and usage
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.root.mkdir(parents=True, exist_ok=True)
        # Nothing is gathered about the machine: one of those probes asks a cloud's metadata service.
        quiet = {"x_disable_meta": True, "x_disable_stats": True, "x_disable_machine_info": True}
        client = wandb.init(
            mode=self.mode,
            project=self.project,
            entity=self.entity,
            group=self.group,
            job_type=os.environ.get("WANDB_JOB_TYPE") or job_type,
            name=name,
            id=run_id,
            resume="allow" if self.mode == "online" else None,
            reinit="create_new",
            dir=self.root,
            config=dict(config),
            settings=wandb.Settings(
                silent=True,
                console="off",
                disable_git=True,
                symlink=False,
                x_save_requirements=False,
                **quiet,
            ),
        )
        # wandb's own step may only grow, and checkpoints are scored after training has passed them.
        client.define_metric("*", step_metric="step")
        return client


def _require_login() -> None:
    import wandb

    try:
        logged_in = wandb.login(prompt=False)
    except wandb.Error as error:
        raise LabError(f"wandb refuses the login: {error} Mend that, or set wandb.mode=offline.") from error
    if not logged_in:
        raise LabError(
            "wandb is to run online, but has no key. Run 'wandb login', or set wandb.mode=offline."
        )
