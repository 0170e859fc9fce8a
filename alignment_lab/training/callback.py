"""Calibration measured during a user's own Trainer or TRL run."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from transformers import TrainerCallback, TrainerControl

from alignment_lab.config.keywords import OneOrMore, PathLike
from alignment_lab.config.prompt import Format, Style
from alignment_lab.config.recipe import Demonstrations
from alignment_lab.errors import LabError
from alignment_lab.eval.measures import Measurements, measure_scores
from alignment_lab.eval.scores import Scores
from alignment_lab.eval.task_loader import TaskLoader
from alignment_lab.models.loading import Model
from alignment_lab.models.local import LocalScorer
from alignment_lab.questions.encoded import EncodedEvalSet
from alignment_lab.questions.question import Question
from alignment_lab.questions.tasks import QuestionSource

_LOGGED = (
    *("accuracy", "confidence", "overconfidence", "ece", "ece_floor_95", "ece_normalized", "nll"),
    *("letter_mass", "format_prob"),
)


class CalibrationCallback(TrainerCallback):
    """Log `eval_<task>_<metric>` where the trainer logs: before training, every `every` steps and at the end.

    Training is unchanged, as the callback draws no random number and leaves the model as it found it.
    The trainer needs its tokenizer as `processing_class`. The other keywords are those of `evaluate`.
    """

    def __init__(
        self,
        trainer: Any,
        task: "OneOrMore[PathLike] | QuestionSource" = "general_knowledge",
        *,
        every: int = 100,
        limit: int | None = 500,
        shots: int = 0,
        format: Format = "paren",
        style: Style = "plain",
        prompt: PathLike | None = None,
        demonstrations: Demonstrations = "own",
        draws: Literal[1] = 1,
        subjects: OneOrMore[str] | None = None,
        seed: int = 0,
        data: PathLike | Mapping[str, PathLike] | None = None,
        columns: Mapping[str, str] | None = None,
        answer_base: Literal[0, 1] | None = None,
        encoding: str | None = None,
    ) -> None:
        loader = TaskLoader.of(task, locals(), "CalibrationCallback")
        if every < 1:
            raise LabError(f"CalibrationCallback: every is {every}. Give a number of steps from 1.")
        if trainer.processing_class is None:
            raise LabError(
                "CalibrationCallback needs a tokenizer. Give it to the trainer as processing_class."
            )
        prompts = loader.config.prompts()
        if len(prompts) > 1:
            raise LabError(
                "CalibrationCallback logs one setting. Give one value each for shots, format and style."
            )
        self._trainer, self._every = trainer, every
        self._scorer = LocalScorer(Model.in_memory(trainer.model, trainer.processing_class))
        self._encoded = [self._scorer.encode(each) for each in loader.eval_sets(loader.tasks(), prompts)]
        self._last_step: int | None = None

    @property
    def questions(self) -> list[Question]:
        """The questions that are scored."""
        return [item.question for each in self._encoded for item in each.items]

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
            measured = {each.task.name: self._measure(each) for each in self._encoded}
        logs = {
            f"eval_{task}_{name}": value
            for task, metrics in measured.items()
            for name in _LOGGED
            if (value := metrics[name]) is not None
        }
        # Not `trainer.log`, which would flush TRL's running averages and cancel this step's own log.
        state.log_history.append({**logs, "epoch": state.epoch, "step": state.global_step})
        self._trainer.callback_handler.on_log(args, state, TrainerControl(), logs)

    def _measure(self, encoded: EncodedEvalSet) -> Measurements:
        scored = self._scorer.score(encoded)
        answers = np.array([item.question.answer for item in encoded.items])
        scores = Scores(scored.letter_logprobs, answers, scored.format_logprob)
        return measure_scores(scores, intervals=False, only=_LOGGED)
