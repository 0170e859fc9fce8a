"""Where the shared-prefix forward goes under TRL. Nothing else relies on TRL's internals.

Both trainers get their log-probabilities from one call, `model(..., labels=..., fused_lm_head=True)`.
Answering that call ourselves leaves the losses, the metrics and the loop to TRL.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from trl import DPOTrainer, SFTTrainer
from trl.trainer.utils import FusedCausalLMOutput

from alignment_lab.data_gen.masking import IGNORED
from alignment_lab.models.budget import TokenBudget
from alignment_lab.models.forward import next_token_logits
from alignment_lab.models.prefix_tree import Ints, PrefixTree


class _PreparedRows:
    """Takes rows as they are. TRL's own preparation would add an EOS, truncate, and drop rows silently."""

    args: Any
    optimizer: Any
    steps_before = 0
    """Taken by an earlier trainer, whose work this one resumes."""

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def _send_telemetry(self) -> None:
        """A study reports to no one."""

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> LambdaLR:
        """Linear warm-up, then constant. The stock warm-up starts at 0 and wastes the first step."""
        warmup, before = max(self.args.warmup_steps, 1), self.steps_before
        self.lr_scheduler = LambdaLR(
            optimizer or self.optimizer, lambda step: min((before + step + 1) / warmup, 1.0)
        )
        return self.lr_scheduler


class SftTrainer(_PreparedRows, SFTTrainer):
    pass


class DpoTrainer(_PreparedRows, DPOTrainer):
    def use_reference(self, logprobs: Callable[[Sequence[Ints], Ints], Sequence[float]]) -> None:
        """Stand `logprobs(contexts, next_tokens)` in for the reference model."""

        def forward(input_ids: Tensor, labels: Tensor, **_: Any) -> FusedCausalLMOutput:
            places, contexts, targets = _labelled(input_ids, labels)
            values = torch.tensor(logprobs(contexts, targets), device=labels.device)
            return FusedCausalLMOutput(log_probs=_spread(values, places, labels))

        self.ref_model = forward


@contextmanager
def shared_prefixes(network: PreTrainedModel, budget: TokenBudget) -> Iterator[None]:
    """Enter once the trainer is built. Leaving also removes the wrapper that TRL put on `forward`."""
    wrapped = network.forward

    def forward(*args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
        if not fused_lm_head:
            return wrapped(*args, **inputs)
        return budget.fit(
            lambda: _label_logprobs(network, inputs["input_ids"], inputs["labels"], budget.tokens)
        )

    network.forward = forward
    try:
        yield
    finally:
        del network.forward
        if hasattr(network, "_hf_hook"):  # a device map wraps `forward` too, and that must stay
            network.forward = wrapped


def _label_logprobs(
    network: PreTrainedModel, input_ids: Tensor, labels: Tensor, budget: int
) -> FusedCausalLMOutput:
    """The per-token fields of TRL's fused head, each (B, T - 1) and zero where there is no label."""
    places, contexts, targets = _labelled(input_ids, labels)
    groups = PrefixTree(contexts).groups(budget)
    # Over budget, each group is computed again in the backward pass, so only one's activations are held.
    run = _fields if len(groups) == 1 else partial(checkpoint, _fields, use_reentrant=False)
    parts = [run(network, [contexts[i] for i in group], targets[group], budget) for group in groups]
    ordered = places[np.concatenate(groups)]
    fields = {name: _spread(torch.cat([part[name] for part in parts]), ordered, labels) for name in parts[0]}
    return FusedCausalLMOutput(**fields, label_mask=labels[:, 1:] != IGNORED)


def _fields(
    network: PreTrainedModel, contexts: Sequence[Ints], targets: Ints, budget: int
) -> dict[str, Tensor]:
    indices, chunks = zip(*next_token_logits(network, contexts, budget), strict=True)
    logits = torch.cat(chunks)[np.argsort(np.concatenate(indices))]
    wanted = torch.as_tensor(targets, device=logits.device)
    logprobs = logits.log_softmax(dim=-1)
    with torch.no_grad():
        probs = logprobs.exp()
        fields = {
            "entropy": -(probs * logprobs).sum(dim=-1),
            "log_sum_sq_probs": probs.square().sum(dim=-1).log(),
            "mean_logits": logits.mean(dim=-1),
            "is_top1": logits.argmax(dim=-1) == wanted,
        }
    return {"log_probs": logprobs.gather(1, wanted[:, None])[:, 0], **fields}


def _labelled(input_ids: Tensor, labels: Tensor) -> tuple[Ints, list[Ints], Ints]:
    """For each label of a right-padded batch: its (row, column) once shifted, its context, and itself."""
    tokens, targets = input_ids.cpu().numpy(), labels[:, 1:].cpu().numpy()
    places = np.argwhere(targets != IGNORED)
    return places, [tokens[row, : column + 1] for row, column in places], targets[targets != IGNORED]


def _spread(values: Tensor, places: Ints, labels: Tensor) -> Tensor:
    grid = torch.zeros_like(labels[:, 1:], dtype=values.dtype)
    rows, columns = torch.as_tensor(places, device=grid.device).T
    return grid.index_put((rows, columns), values.to(grid.device))
