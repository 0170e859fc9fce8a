"""The KL penalty as a callback for a user's own Trainer or TRL run."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from alignment_lab.config.keywords import PathLike
from alignment_lab.config.prompt import Style
from alignment_lab.config.recipe import EvalConfig, Seed
from alignment_lab.config.schema import Config, validate
from alignment_lab.config.wording import Wording
from alignment_lab.data_gen.anchor_questions import (
    EMBEDDED,
    in_anchor_order,
    letter_contexts,
    load_anchor_questions,
)
from alignment_lab.errors import LabError
from alignment_lab.hashing import digest
from alignment_lab.models.fast.forward import all_logits
from alignment_lab.models.fast.prefix_tree import Ints, PrefixTree
from alignment_lab.models.loading import Model
from alignment_lab.progress import progress, say
from alignment_lab.questions import memory
from alignment_lab.questions.overlap import without
from alignment_lab.questions.tasks import QuestionSource, is_in_memory
from alignment_lab.training.callback import CalibrationCallback
from alignment_lab.training.kl_penalty import KlTargets
from alignment_lab.training.stored_distributions import StoredDistributions

_NAME = "CalibrationGuard"
# Not the class's name, or `restore_callback_states_from_checkpoint` would try to build a guard from it.
_STATE_KEY = "calibration_guard"
_PASS_TOKENS = 512  # about the most tokens whose activations are held at a time
_QUESTIONS_AT_A_TIME = 32
# These update weights during a backward pass, or swap them between steps.
_REFUSED_OPTIMISERS = ("lomo", "layerwise", "schedule_free")


class _Settings(Config):
    weight: Annotated[float, Field(ge=0, le=1_000_000)]
    questions_per_step: Annotated[int, Field(ge=1, le=4096)]
    limit: Annotated[int, Field(ge=1, le=16_384)]
    style: Style
    seed: Seed


@dataclass(frozen=True)
class _Record:
    """What a checkpoint's trainer_state.json says about the starting model's distributions."""

    file: str
    file_digest: str
    contexts_digest: str


class CalibrationGuard(TrainerCallback):
    """Add weight x KL(start, tuned) on a few multiple-choice questions to each step, and log `guard_kl`.

    `task` is a task with a training split, or a file or table of questions, which need no answers. By default
    it is an embedded set. Each step takes the next `questions_per_step` of at most `limit` questions.
    The start is the model as it is when training begins. Its distributions are stored in the trainer's
    `output_dir`, so that a resumed training is held to the same start.
    The trainer needs its tokenizer as `processing_class`. The other keywords are those of `evaluate`.
    """

    def __init__(
        self,
        trainer: Any,
        task: "QuestionSource | None" = None,
        weight: float = 1.0,
        *,
        questions_per_step: int = 2,
        limit: int = 256,
        style: Style = "plain",
        prompt: PathLike | None = None,
        seed: int = 0,
        data: PathLike | Mapping[str, PathLike] | None = None,
        columns: Mapping[str, str] | None = None,
        encoding: str | None = None,
    ) -> None:
        given = locals()
        self._settings = validate(_Settings, {key: given[key] for key in _Settings.model_fields}, _NAME)
        _check_trainer(trainer)
        self._trainer, self._model = trainer, Model.in_memory(trainer.model, trainer.processing_class)
        self._wording = Wording.read(Path(prompt) if prompt else None)
        source = EMBEDDED if task is None else task
        name = memory.NAME if is_in_memory(source) else str(source)
        folder = validate(EvalConfig, {"tasks": [name], "data": data or {}}, _NAME).data_for(name)
        questions = load_anchor_questions(source, folder, columns=columns, encoding=encoding)
        self._questions = in_anchor_order(questions, self._settings.seed)
        self._contexts: list[Ints] = []
        self._start: StoredDistributions | None = None
        self._unlogged_kls: list[float] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        handler = self._trainer.callback_handler
        if sum(isinstance(each, CalibrationGuard) for each in handler.callbacks) > 1:
            raise LabError(f"The trainer has more than one {_NAME}. Give all the questions to one.")
        # Loggers see `guard_kl` only if it is added before their turn.
        handler.callbacks = [self, *(each for each in handler.callbacks if each is not self)]
        with self._trainer.accelerator.autocast(), self._model.for_scoring() as module:
            self._module = module  # its fast path has now been checked, in the trainer's precision
        self._contexts = self._contexts or self._choose_contexts()
        self._unlogged_kls = []
        if state.global_step:
            self._start = self._stored_start(args, state)
        elif self._start is None:  # after an earlier call of `train`, the model is no longer the start
            self._start = self._measure_start()
        file_digest = self._start.digest()
        self._file = Path(args.output_dir).resolve() / f"calibration-guard-{file_digest}.safetensors"
        record = _Record(str(self._file), file_digest, self._contexts_digest())
        state.stateful_callbacks[_STATE_KEY] = asdict(record)
        if args.save_strategy != "no" and args.should_save:
            self._start.save(self._file)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Put the penalty's gradient where the trainer then accumulates, averages, unscales and clips.

        Every process computes the same questions, so their average is this gradient again.
        """
        if self._start is None:
            raise LabError(f"{_NAME} was added during training. Add it before you call trainer.train().")
        weight, count = self._settings.weight, min(self._settings.questions_per_step, len(self._contexts))
        rows = [(state.global_step * count + offset) % len(self._contexts) for offset in range(count)]
        targets = KlTargets([self._contexts[row] for row in rows], self._start.logprobs(rows))
        scaler, step_kl = self._trainer.accelerator.scaler, 0.0
        for group in PrefixTree(targets.contexts).groups(_PASS_TOKENS):
            with self._as_evaluated(), torch.set_grad_enabled(weight > 0):
                logits = all_logits(self._module, [targets.contexts[i] for i in group], _PASS_TOKENS)
            kl = targets.kl(logits.log_softmax(dim=-1), group).sum() / count
            if weight:
                (scaler.scale(weight * kl) if scaler else weight * kl).backward()
            step_kl += kl.item()
        if math.isfinite(step_kl):
            self._unlogged_kls.append(step_kl)
        elif weight and not scaler:  # a scaler skips such a step
            raise LabError(
                f"{_NAME}: the KL is not finite at step {state.global_step + 1}. Lower the learning rate."
            )

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        """Add the mean KL of the steps since the last training loss was logged."""
        if "loss" in logs and self._unlogged_kls:
            logs["guard_kl"] = state.log_history[-1]["guard_kl"] = fmean(self._unlogged_kls)
            self._unlogged_kls = []

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Store the start if another callback asks for a checkpoint in a training that planned none."""
        if self._start and args.should_save and not self._file.exists():
            self._start.save(self._file)

    def _choose_contexts(self) -> list[Ints]:
        """Tokenise the first questions that no `CalibrationCallback` of the trainer scores."""
        callbacks, model, settings = self._trainer.callback_handler.callbacks, self._model, self._settings
        scoring = [each for each in callbacks if isinstance(each, CalibrationCallback)]
        questions = without(self._questions, (question for each in scoring for question in each.questions))
        if not questions:
            raise LabError(f"{_NAME}: CalibrationCallback scores all of its questions. Give it other ones.")
        contexts = letter_contexts(
            _NAME, questions[: settings.limit], model.tokenizer, settings.style, self._wording
        )
        fitting = [np.array(ids) for ids in contexts if len(ids) <= model.max_length]
        if not fitting:
            raise LabError(f"{_NAME}: no question fits in {model.max_length} tokens. Give it shorter ones.")
        if scored := len(self._questions) - len(questions):
            say(f"{_NAME} leaves out the questions that CalibrationCallback scores: {scored}.")
        if too_long := len(contexts) - len(fitting):
            say(f"{_NAME} leaves out the questions of more than {model.max_length} tokens: {too_long}.")
        return fitting

    def _contexts_digest(self) -> str:
        return digest([context.tolist() for context in self._contexts])

    def _measure_start(self) -> StoredDistributions:
        def chunks() -> Iterator[torch.Tensor]:
            with progress(f"{_NAME}: the starting model", len(self._contexts), "questions") as advance:
                for first in range(0, len(self._contexts), _QUESTIONS_AT_A_TIME):
                    contexts = self._contexts[first : first + _QUESTIONS_AT_A_TIME]
                    with self._as_evaluated():
                        targets = KlTargets.of(self._module, contexts, self._model.budget)
                    yield targets.base_logprobs
                    advance(len(contexts))

        return StoredDistributions.of(chunks())

    def _stored_start(self, args: Any, state: Any) -> StoredDistributions:
        """Find the distributions that a checkpoint was held to. The model in memory is already tuned."""
        if _STATE_KEY not in state.stateful_callbacks:
            raise LabError(
                f"{_NAME}: the checkpoint of step {state.global_step} was trained without the guard, so the "
                "starting model's answers are not known. Train from the start with it, or resume without it."
            )
        record = _Record(**state.stateful_callbacks[_STATE_KEY])
        if record.contexts_digest != self._contexts_digest():
            raise LabError(
                f"{_NAME}: the checkpoint was trained with other questions, or another prompt or tokenizer. "
                "Give the guard the task, limit, style, prompt and seed that it had then."
            )
        in_output_dir = Path(args.output_dir) / Path(record.file).name
        for path in (in_output_dir, Path(record.file)):
            if start := StoredDistributions.load(path, record.file_digest):
                return start
        raise LabError(
            f"{_NAME}: {in_output_dir} is missing or damaged. It holds the starting model's answers, which a "
            "tuned model cannot give. Copy it there from the first training's output_dir, or train again."
        )

    @contextmanager
    def _as_evaluated(self) -> Iterator[None]:
        """Compute in the trainer's precision, but without dropout: no random number is drawn."""
        modes = {layer: layer.training for layer in self._module.modules()}
        self._module.eval()
        try:
            with self._trainer.accelerator.autocast():
                yield
        finally:
            for layer, mode in modes.items():
                layer.training = mode


def _check_trainer(trainer: Any) -> None:
    """Refuse every set-up in which a gradient added before the step's first batch is not known to count."""
    args, kind = trainer.args, trainer.accelerator.distributed_type.value
    is_sharded = (
        kind not in ("NO", "MULTI_CPU", "MULTI_GPU")
        or args.fsdp
        or args.deepspeed
        or any(isinstance(weight, DTensor) for weight in trainer.model.parameters())
        or getattr(trainer.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1
    )
    problems = {
        "is not tested with FSDP, DeepSpeed or other sharding. Use one process, or DDP": is_sharded,
        f"cannot add its gradient under optim={args.optim.value}. Use AdamW": any(
            part in args.optim.value for part in _REFUSED_OPTIMISERS
        ),
        "needs a backward pass that ddp_static_graph forbids. Turn that off": getattr(
            args, "ddp_static_graph", None
        ),
        "cannot follow a model that model_init builds anew. Give the trainer a model": trainer.model_init,
        "needs a tokenizer. Give it to the trainer as processing_class": trainer.processing_class is None,
    }
    for problem in (problem for problem, found in problems.items() if found):
        raise LabError(f"{_NAME} {problem}.")
