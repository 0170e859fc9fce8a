"""Starting wandb runs: where they go, under which ids, and how long to wait for them."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alignment_lab.config.recipe import WandbConfig
from alignment_lab.hashing import digest
from alignment_lab.tracking.content import RunSpec


@dataclass(frozen=True)
class Destination:
    """Where a study's runs go, in wandb and on disk."""

    project: str
    entity: str | None
    folder: Path
    """The study's run directory."""
    root: Path
    """wandb keeps its files in a folder wandb/ below this one."""
    study_id: Callable[[], str]

    @classmethod
    def of(cls, config: WandbConfig, folder: Path, study_id: Callable[[], str]) -> "Destination":
        """Take each setting from the recipe, or else from wandb's environment variable."""
        return cls(
            project=config.project or os.environ.get("WANDB_PROJECT") or "alignment-lab",
            entity=config.entity or os.environ.get("WANDB_ENTITY") or None,
            folder=folder,
            root=Path(os.environ.get("WANDB_DIR") or folder).expanduser(),
            study_id=study_id,
        )

    @property
    def group(self) -> str:
        return os.environ.get("WANDB_RUN_GROUP") or f"{self.folder.resolve().name}-{self.study_id()}"

    def run_id(self, spec: RunSpec) -> str:
        """Compute the run's id. Changing this formula would log every stored study a second time."""
        return f"{self.study_id()}-{digest(spec.name, spec.job_type == 'summary')[:8]}"

    def state_file(self, name: str) -> Path:
        """Return the path of a small file that remembers something about a run between commands."""
        return self.folder / "wandb" / "state" / name


def start_run(destination: Destination, spec: RunSpec, run_id: str, *, online: bool) -> Any:
    """Start a wandb run, and leave alone any run that the user has open."""
    import wandb

    settings = wandb.Settings(
        silent=True,
        console="off",
        symlink=False,
        # Nothing is collected about the machine. One of these probes would ask a cloud's metadata service.
        disable_git=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
    )
    if online:
        # Left to itself, wandb waits for ever to finish a run while its server answers 503.
        settings.init_timeout = float(os.environ.get("WANDB_INIT_TIMEOUT") or 30)
        settings.finish_timeout = float(os.environ.get("WANDB_FINISH_TIMEOUT") or 60)
        settings.finish_timeout_raises = True
    destination.root.mkdir(parents=True, exist_ok=True)
    client = wandb.init(
        mode="online" if online else "offline",
        project=destination.project,
        entity=destination.entity,
        group=destination.group,
        job_type=os.environ.get("WANDB_JOB_TYPE") or spec.job_type,
        name=spec.name,
        id=run_id,
        resume="allow" if online else None,
        reinit="create_new",
        dir=destination.root,
        config=dict(spec.config),
        settings=settings,
    )
    if online:
        # This would print every retry for as long as the server fails, and no setting of a run turns it off.
        with suppress(AttributeError):
            client._run_status_checker.stop()
    # wandb's own step may only grow, but checkpoints are scored after training has passed them.
    client.define_metric("*", step_metric="step")
    return client
