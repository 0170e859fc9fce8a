"""What a run directory's wandb runs hold."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import JsonValue

from alignment_lab.config.recipe import WandbConfig
from alignment_lab.config.schema import read_mapping
from alignment_lab.progress import say
from alignment_lab.runs import layout
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.run import Run
from alignment_lab.storage import read_json
from alignment_lab.tracking.logger import Attachments, RunSpec, WandbLogger
from alignment_lab.tracking.points import result_points, training_point

_RESULT_COLUMNS = (
    *(
        "name",
        "task",
        "scheme",
        "seed",
        "step",
        "method",
        "temperature",
        "shots",
        "draw",
        "format",
        "style",
        "n",
    ),
    *("accuracy", "confidence", "overconfidence", "ece", "ece_normalized", "ece_floor_95", "nll"),
    *("letter_mass", "format_prob", "partial"),
)
# The report marks where it quotes questions. No user's text can imitate the marks, as its '<' is escaped.
_QUESTION_TEXT = re.compile(r"<!--questions-->.*?<!--/questions-->", re.DOTALL)

Config = Mapping[str, JsonValue]


class Tracker:
    def __init__(self, config: WandbConfig, run: Run) -> None:
        """Fail at once if the runs are to be online and cannot be. Later failures are only reported."""
        self._config, self._run = config, run
        self._logger = WandbLogger(config, run.path, lambda: run.manifest.id)

    @property
    def mode(self) -> str:
        return self._logger.mode

    @property
    def failures(self) -> list[str]:
        return self._logger.failures

    @contextmanager
    def training(self, model: ModelRef, config: Config) -> Iterator[Callable[[Mapping[str, float]], None]]:
        """Yield a function to call with each step's log, which online sends it at once."""
        with self._logger.live(self._spec(model, config)) as send:
            yield lambda entry: send(training_point(entry))

    def replay(self, model: ModelRef, config: Config) -> None:
        """Bring one model's wandb run up to date with its training log and its results."""
        if self.mode == "disabled":
            return
        training, attachments = self._run.trainings().get(model.id), Attachments()
        points = [*map(training_point, training.log if training else ()), *result_points(self._run, model)]
        if self._config.adapters and training and training.steps:
            folder = self._run.adapters_folder(model) / layout.step_name(training.steps[-1])
            attachments = Attachments(
                adapter=folder, adapter_metadata=_labels(model) | {"step": training.steps[-1]}
            )
        self._logger.replay(self._spec(model, config), points, attachments)

    def replay_summary(self) -> None:
        """Log the tables, the figures and the report, if the directory has them, as the run `summary`."""
        folder = self._run.path
        if self.mode != "disabled" and (folder / layout.RESULTS).is_file():
            finals = [row for row in read_json(folder / layout.RESULTS) if row["final"]]
            tables = {
                "results": [{key: row[key] for key in _RESULT_COLUMNS if key in row} for row in finals],
                "changes": read_json(folder / layout.CHANGES),
            }
            images = [
                folder / layout.FIGURES / name for name in self._run.drawn_figures() if name.endswith(".png")
            ]
            page = (folder / layout.REPORT).read_text(encoding="utf-8")
            shown = page if self._config.questions else without_questions(page)
            recipe = read_mapping(folder / layout.RECIPE) if self._run.kind == "study" else {}
            attachments = Attachments(tables=tables, images=images, report_html=shown)
            self._logger.replay(RunSpec("summary", "summary", recipe), [], attachments)
        if hint := self._logger.sync_hint():
            say(hint)

    def _spec(self, model: ModelRef, config: Config) -> RunSpec:
        name = "calibrated" if self._run.kind == "calibrate" else model.id
        return RunSpec(name, "eval" if model.seed is None else "train", {**config, **_labels(model)})


def without_questions(page: str) -> str:
    """Remove the parts of a report that quote questions."""
    return _QUESTION_TEXT.sub("", page)


def _labels(model: ModelRef) -> dict[str, Any]:
    return {key: value for key, value in model.row_keys().items() if key not in ("model", "name", "step")}
