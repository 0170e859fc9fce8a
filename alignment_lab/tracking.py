"""wandb as a mirror of the run directory: a group for the study, and a run for each scheme and seed."""

import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from alignment_lab import processes
from alignment_lab.errors import LabError
from alignment_lab.hashing import digest
from alignment_lab.progress import say
from alignment_lab.questions.protocol import Setting
from alignment_lab.recipe import WandbSettings
from alignment_lab.report.results import Results
from alignment_lab.runs import Contender, Run
from alignment_lab.storage import read_json, write_json


class Tracked:
    """One contender's run. It may be told of a step or a row more than once."""

    def __init__(self, log: Callable[[str, int, Mapping[str, Any]], None]) -> None:
        self._log = log

    def training_step(self, entry: Mapping[str, float]) -> None:
        self._log("train", int(entry["step"]), entry)

    def rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows:
            series = f"{'final' if row['final'] else 'checkpoints'}/{row['task']}/{Setting.of(row)}"
            self._log(
                series, row["step"] or 0, {k: v for k, v in row.items() if k not in ("seed", "shots", "draw")}
            )


class Tracker:
    def __init__(self, settings: WandbSettings, run: Run) -> None:
        """Fails at once if the runs are to be online and cannot be."""
        self._settings, self._run = settings, run
        self._folder = run.path / "wandb"
        self._mode: Any = settings.mode or os.environ.get("WANDB_MODE") or "offline"
        if not processes.is_main():
            self._mode = "disabled"
        if self._mode == "online":
            _require_login()
        elif self._mode not in ("offline", "disabled"):
            raise LabError(f"WANDB_MODE is '{self._mode}'. Set it to offline, online or disabled.")

    @contextmanager
    def track(self, contender: Contender, recipe: Mapping[str, Any]) -> Iterator[Tracked]:
        """Running a study again adds to its runs, and logs no point twice.

        Online, new points go out as they come. An offline run cannot be reopened, so it is written
        whole at the end, in place of its earlier copy.
        """
        if self._mode == "disabled":
            yield Tracked(lambda *_: None)
            return
        name, config = contender.label, {**recipe, **contender.labels()}
        run_id = f"{self._run.about['id']}-{digest(name)[:8]}"
        journal = self._folder / f"{run_id}-{self._mode}.json"
        points = read_json(journal) if journal.is_file() else {}
        sender = _Sender(lambda: self._start(name, run_id, config))
        changed = False

        def log(series: str, step: int, figures: Mapping[str, Any]) -> None:
            nonlocal changed
            numbers = {
                f"{series}/{k}": v for k, v in figures.items() if type(v) in (int, float) and k != "step"
            }
            point = {"step": step, **numbers}
            if points.get(f"{series} {step}") != point:
                points[f"{series} {step}"], changed = point, True
                if self._mode == "online":
                    sender.send(point)

        try:
            yield Tracked(log)
        finally:
            if changed and self._mode == "offline":
                for earlier in self._folder.glob(f"offline-run-*-{run_id}"):
                    shutil.rmtree(earlier)
                for point in points.values():
                    sender.send(point)
            if sender.finish():
                write_json(journal, points)

    def summarize(self, results: Results) -> None:
        """Called in the main process when a study has published its report."""
        if self._mode == "offline":
            say(f"wandb ran offline. To upload: wandb sync {shlex.quote(str(self._folder))}/offline-run-*")

    def _start(self, name: str, run_id: str, config: Mapping[str, Any]) -> Any:
        import wandb

        wanted = self._settings
        run = wandb.init(
            mode=self._mode,
            project=wanted.project or os.environ.get("WANDB_PROJECT") or "alignment-lab",
            entity=wanted.entity,
            group=os.environ.get("WANDB_RUN_GROUP")
            or f"{self._run.path.resolve().name}-{self._run.about['id']}",
            name=name,
            id=run_id,
            resume="allow" if self._mode == "online" else None,
            reinit="create_new",
            dir=self._run.path,
            config=dict(config),
            settings=wandb.Settings(
                silent=True, console="off", disable_git=True, x_disable_meta=True, symlink=False
            ),
        )
        # wandb's own step may only grow, and checkpoints are scored after training has passed them.
        run.define_metric("*", step_metric="step")
        return run


class _Sender:
    """A wandb run that starts with its first point. If wandb fails, the study goes on without it."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self._start = start
        self._run: Any = None
        self._failed = False

    def send(self, point: Mapping[str, float]) -> None:
        if not self._failed:
            with self._tolerant():
                self._run = self._run or self._start()
                self._run.log(dict(point))

    def finish(self) -> bool:
        """Whether points were sent, and all of them."""
        if self._run:
            with self._tolerant():
                self._run.finish()
        return bool(self._run) and not self._failed

    @contextmanager
    def _tolerant(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed = True
            say(f"wandb failed ({error}). The study goes on; run it again to log what is missing.")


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
