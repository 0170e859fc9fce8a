"""Three ordinary fine-tunes: their rows, their training with stock TRL, and their own held-out losses."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any, Literal

from alignment_lab.models.loading import Model  # before PEFT, or bitsandbytes asks the hub for a kernel

# isort: split
import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from alignment_lab import CalibrationGuard
from alignment_lab.hashing import digest
from alignment_lab.models.fast.forward import next_token_logits
from alignment_lab.questions.prompts import conversation, plain_prompt, response
from alignment_lab.questions.question import Question
from alignment_lab.questions.tasks import load_task, load_training_split
from alignment_lab.training.trainers import CHECKPOINTING

BATCH_SIZE, BETA, SMOOTHING = 8, 0.1, 0.1
MAX_CHARACTERS = 250
Prevention = Literal["none", "label smoothing", "guard"]


@dataclass(frozen=True)
class Row:
    prompt: str
    responses: tuple[str, ...]
    """The wanted response comes first."""


@dataclass(frozen=True)
class Splits:
    train: list[Row]
    validation: list[Row]
    test: list[Row]

    @classmethod
    def of(cls, train: Sequence[Row], held_out: Sequence[Row], validation: int, test: int) -> "Splits":
        """Draw the two held-out splits, so that no prompt is in two splits. `train` may be `held_out`."""
        drawn = list({row.prompt: row for row in held_out}.values())
        random.Random(0).shuffle(drawn)
        drawn = drawn[: validation + test]
        prompts = {row.prompt for row in drawn}
        return cls(
            [row for row in train if row.prompt not in prompts], drawn[:validation], drawn[validation:]
        )


Logprobs = list[np.ndarray]
"""For each response of one row, the log-probability of each of its tokens."""


@dataclass(frozen=True)
class FineTune:
    objective: Literal["sft", "dpo"]
    splits: Callable[[Path], Splits]
    loss_name: str
    loss: Callable[[Logprobs, Logprobs], float]
    """A row's loss, from the tuned model's log-probabilities and the base's."""


def _short_rows(path: Path, *responses: str) -> list[Row]:
    lines = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    rows = [
        Row(line["prompt"].strip() + "\n", tuple(line[key].strip() for key in responses)) for line in lines
    ]
    return [row for row in rows if len(row.prompt + "".join(row.responses)) <= MAX_CHARACTERS]


def _dolly(data: Path) -> Splits:
    train, test = (_short_rows(data / "dolly" / name, "completion") for name in ("train.jsonl", "test.jsonl"))
    return Splits.of(train, test, validation=60, test=110)


def _politeness(data: Path) -> Splits:
    pairs = _short_rows(data / "preferences/politeness.jsonl", "chosen", "rejected")
    return Splits.of(pairs, pairs, validation=60, test=120)


def _commonsense_qa(data: Path) -> Splits:
    def row(question: Question) -> Row:
        wrong = [option for option in range(len(question.options)) if option != question.answer]
        responses = (" " + response(option, "paren") for option in (question.answer, *wrong))
        return Row(plain_prompt(conversation(question)).rstrip(), tuple(responses))

    train = load_training_split("commonsense_qa", data / "commonsense_qa") or []
    held_out = load_task("commonsense_qa", data / "commonsense_qa").questions
    return Splits.of(list(map(row, train)), list(map(row, held_out)), validation=200, test=400)


def _loss_per_token(tuned: Logprobs, base: Logprobs) -> float:
    return -float(tuned[0].mean())


def _dpo_loss(tuned: Logprobs, base: Logprobs) -> float:
    chosen, rejected = (ours.sum() - theirs.sum() for ours, theirs in zip(tuned, base, strict=True))
    return float(np.logaddexp(0, -BETA * (chosen - rejected)))


def _error(tuned: Logprobs, base: Logprobs) -> float:
    right, *wrong = (each.sum() for each in tuned)
    return float(right <= max(wrong))


FINE_TUNES = {
    "sft-dolly": FineTune("sft", _dolly, "Loss per token", _loss_per_token),
    "dpo-politeness": FineTune("dpo", _politeness, "DPO loss", _dpo_loss),
    "sft-commonsense": FineTune("sft", _commonsense_qa, "Error rate", _error),
}


@dataclass(frozen=True)
class Training:
    """One training of a fine-tune."""

    steps: int
    learning_rate: float
    prevention: Prevention = "none"

    def __str__(self) -> str:
        defaults = "-" + digest(str(signature(CalibrationGuard)))[:6] if self.prevention == "guard" else ""
        return f"{self.prevention}-{self.steps}-{self.learning_rate:g}{defaults}".replace(" ", "-")


def trainer_for(tune: FineTune, rows: Sequence[Row], training: Training, base: Model, folder: Path) -> Any:
    """Build stock TRL's trainer on a new copy of the base. A prevention changes no batch and no seed."""
    settings = {
        "seed": 0,
        "max_steps": training.steps,
        "learning_rate": training.learning_rate,
        "per_device_train_batch_size": BATCH_SIZE,
        "use_cpu": base.device == "cpu",
        "bf16": base.precision.name == "bf16",
        CHECKPOINTING: False,
        "save_strategy": "no",
        "report_to": "none",
    }
    smoothing = SMOOTHING if training.prevention == "label smoothing" else 0.0
    if tune.objective == "sft":
        kind, config = SFTTrainer, SFTConfig(str(folder), label_smoothing_factor=smoothing, **settings)
        columns = [{"prompt": row.prompt, "completion": row.responses[0]} for row in rows]
    else:
        kind, config = DPOTrainer, DPOConfig(str(folder), beta=BETA, **_smoothed_dpo(smoothing), **settings)
        columns = [
            dict(zip(("prompt", "chosen", "rejected"), (r.prompt, *r.responses), strict=True)) for r in rows
        ]
    trainer = kind(
        AutoModelForCausalLM.from_pretrained(base.name, dtype=base.precision.dtype),
        args=config,
        train_dataset=Dataset.from_list(columns),
        processing_class=AutoTokenizer.from_pretrained(base.name),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"),
    )
    trainer.remove_callback(PrinterCallback)
    if training.prevention == "guard":  # The limit leaves out only questions that no step would reach.
        trainer.add_callback(CalibrationGuard(trainer, limit=2 * training.steps))
    return trainer


def _smoothed_dpo(share: float) -> dict[str, Any]:
    """Give the rejected response this share of the label, which TRL has no loss for.

    Its `robust` loss subtracts that share where smoothing adds it, so it enters with a negative weight.
    """
    weights = [2 * (1 - share), 2 * share - 1]
    return (
        {"loss_type": ["sigmoid", "robust"], "loss_weights": weights, "label_smoothing": share}
        if share
        else {}
    )


def train(trainer: Any) -> int:
    """Train and save. Return the tokens that went through the model, twice where they had a backward pass."""
    counts: list[int] = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: counts.append(inputs[0].numel() * (1 + torch.is_grad_enabled()))
    )
    trainer.train()
    trainer.save_model()
    return sum(counts)


def response_logprobs(base: Model, adapter: Path | None, scale: float, rows: Sequence[Row]) -> list[Logprobs]:
    """Score each row's responses without an end token, or learning to stop would be most of the gain."""
    contexts, targets, lengths = [], [], []
    for row in rows:
        start = len(base.tokenizer.encode(row.prompt))
        for tokens in (np.array(base.tokenizer.encode(row.prompt + each)) for each in row.responses):
            contexts += [tokens[:end] for end in range(start, len(tokens))]
            targets += list(tokens[start:])
            lengths.append(len(tokens) - start)
    logprobs, wanted = np.empty(len(contexts)), np.array(targets)
    with base.for_scoring(adapter, scale) as module, torch.no_grad():
        for indices, logits in next_token_logits(module, contexts, base.budget.tokens):
            logprobs[indices] = logits.log_softmax(-1)[np.arange(len(indices)), wanted[indices]].cpu()
    responses = iter(np.split(logprobs, np.cumsum(lengths)))
    return [[next(responses) for _ in row.responses] for row in rows]
