"""Calibration measured during a user's own Trainer or TRL run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl

from alignment_lab.config.schema import validate
from alignment_lab.errors import LabError
from alignment_lab.eval.options import TaskOptions, listed
from alignment_lab.eval.predictions import Predictions
from alignment_lab.eval.summary import point_figures
from alignment_lab.models.loading import Model
from alignment_lab.models.local import LocalScorer

_LOGGED = ("accuracy", "confidence", "ece", "ece_floor_95", "ece_normalized", "letter_mass", "format_prob")


class CalibrationCallback(TrainerCallback):
    """Logs `eval_<task>_<metric>` wherever the trainer logs: before training, every `every` steps, and at
    the end. It draws no random number and leaves the model as it found it, so training is unchanged.

    `options` choose the questions and prompts, as in `evaluate`.
    The trainer needs its tokenizer as `processing_class`.
    """

    def __init__(
        self,
        trainer: Any,
        task: str | Path | Sequence[str | Path] = "general_knowledge",
        *,
        every: int = 100,
        limit: int | None = 500,
        **options: Any,
    ) -> None:
        if every < 1:
            raise LabError(f"CalibrationCallback: every is {every}. Give a number of steps from 1.")
        if trainer.processing_class is None:
            raise LabError(
                "CalibrationCallback needs a tokenizer. Give it to the trainer as processing_class."
            )
        wanted = validate(
            TaskOptions, {"task": listed(task), "limit": limit, **options}, "CalibrationCallback"
        )
        if len(wanted.settings()) > 1:
            raise LabError(
                "CalibrationCallback logs one setting. Give one value each for shots, format and style."
            )
        self._trainer, self._every = trainer, every
        self._scorer = LocalScorer(Model.in_memory(trainer.model, trainer.processing_class))
        self._exams = [self._scorer.encode(each) for each in wanted.assignments(wanted.tasks())]
        self._last_step: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._last_step = None

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Not in on_train_begin: loggers that come later in the list of callbacks are not yet set up there.
        if state.global_step == 0:
            self._log(args, state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self._every == 0 or state.global_step >= state.max_steps:
            self._log(args, state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop:
            self._log(args, state)

    def _log(self, args: Any, state: Any) -> None:
        if state.global_step == self._last_step:
            return
        self._last_step = state.global_step
        with self._scorer.loaded():
            figures = {
                exam.task: point_figures(Predictions.of(exam, self._scorer.score(exam)))
                for exam in self._exams
            }
        logs = {
            f"eval_{task}_{name}": row[name]
            for task, row in figures.items()
            for name in _LOGGED
            if row[name] is not None
        }
        # Not `trainer.log`, which would flush TRL's running averages and cancel this step's own log.
        state.log_history.append({**logs, "epoch": state.epoch, "step": state.global_step})
        self._trainer.callback_handler.on_log(args, state, TrainerControl(), logs)
