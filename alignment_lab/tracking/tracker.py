"""What the commands tell wandb, and when."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from alignment_lab.config.recipe import WandbConfig
from alignment_lab.config.schema import read_mapping
from alignment_lab.contenders import Contender
from alignment_lab.eval.summary import Row
from alignment_lab.hashing import digest
from alignment_lab.progress import say
from alignment_lab.report.results import CHANGES_FILE, Results
from alignment_lab.runs import Run
from alignment_lab.tracking.client import Destination
from alignment_lab.tracking.mirror import Mirror
from alignment_lab.tracking.points import keyed, row_points
from alignment_lab.tracking.uploads import attach_adapter, attach_summary


class Tracked:
    """One contender's run. It may be told of a step or a row more than once."""

    def __init__(self, mirror: Mirror | None, run: Run) -> None:
        self._mirror, self._run = mirror, run

    def training_step(self, entry: Mapping[str, float]) -> None:
        if self._mirror:  # Steps repeated after a crash may differ in their last digits.
            self._mirror.log(*keyed("train", int(entry["step"]), entry), revisable=False)

    def rows(self, rows: Sequence[Row]) -> None:
        """All of the contender's rows."""
        if self._mirror and rows:
            with self._mirror.tolerant():
                for key, point in row_points(rows, self._run):
                    self._mirror.log(key, point)


class Tracker:
    def __init__(self, settings: WandbConfig, run: Run) -> None:
        """Fails at once if the runs are to be online and cannot be. No later failure is raised."""
        self._settings, self._run = settings, run
        self._destination = Destination.of(settings, run)
        self.mode = self._destination.mode
        self.failures: list[str] = []

    @contextmanager
    def track(self, contender: Contender, recipe: Mapping[str, Any]) -> Iterator[Tracked]:
        """Running a study again adds to its runs, and logs no point twice."""
        if self.mode == "disabled":
            yield Tracked(None, self._run)
            return
        job_type = "eval" if contender.seed is None else "train"
        mirror = self._mirror(contender.label, job_type, {**recipe, **contender.labels()})
        try:
            yield Tracked(mirror, self._run)
        finally:
            training = self._run.trainings().get(contender) if self._settings.adapters else None
            step = training.steps[-1] if training and training.steps else None
            if step and (folder := self._run.checkpoint(contender, step).adapter):
                about = {**contender.labels(), "step": step}
                mirror.close(about, lambda client: attach_adapter(client, folder, about))
            else:
                mirror.close()
            self.failures += [mirror.name] if mirror.failed else []

    def summarize(self, results: Results | None) -> None:
        """Called in the main process, last, with the published results if there are any."""
        if results and self.mode != "disabled":
            recipe, questions = self._run.path / "recipe.yaml", self._settings.questions
            mirror = self._mirror("summary", "summary", read_mapping(recipe) if recipe.is_file() else {})
            content = digest(results.rows, (results.out / CHANGES_FILE).read_bytes(), questions)
            mirror.close(content, lambda client: attach_summary(client, results, questions))
            self.failures += [mirror.name] if mirror.failed else []
        if self.mode == "offline":
            folder = shlex.quote(str(self._destination.root / "wandb"))
            say(f"wandb ran offline. To upload: wandb sync {folder}/offline-run-*-{self._run.about['id']}-*")

    def _mirror(self, name: str, job_type: str, config: Mapping[str, Any]) -> Mirror:
        study = self._run.about["id"]  # final only once the run has begun
        group = self._destination.group or f"{self._run.path.resolve().name}-{study}"
        run_id = f"{study}-{digest(name, job_type == 'summary')[:8]}"
        destination = replace(self._destination, group=group)
        return Mirror(destination, self._run.path / "wandb" / "journal", run_id, name, job_type, config)
