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
from alignment_lab.models.fast.forward import all_logits
from alignment_lab.models.fast.prefix_tree import Ints, PrefixTree
from alignment_lab.training.kl_penalty import Anchor, Held, kl_from


class _Additions:
    """What we change in both trainers."""

    args: Any
    accelerator: Any
    optimizer: Any
    _metrics: Any
    steps_before = 0
    """Taken by an earlier trainer, whose work this one resumes."""

    anchor: Anchor | None = None

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        trl_loss = partial(super().compute_loss, model, inputs, *args, **kwargs)  # type: ignore[misc]
        if not self.anchor:
            return trl_loss()
        rows = self.args.per_device_train_batch_size  # in DPO, the chosen responses come first
        held = self.anchor.hold(inputs["input_ids"][:rows], inputs["attention_mask"][:rows])
        loss = trl_loss()
        assert held.kl is not None
        kl = held.kl.mean().to(loss.device)
        self._metrics["train"]["anchor_kl"].append(self.accelerator.gather(kl.detach()).mean().item())
        # SFT's loss is already a share of the whole step's. DPO's is divided by the trainer afterwards.
        share = self.args.gradient_accumulation_steps if isinstance(self, SFTTrainer) else 1
        return loss + self.anchor.weight * kl / share

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        """TRL's own would add an EOS, truncate, and drop rows silently."""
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


class SftTrainer(_Additions, SFTTrainer):
    pass


class DpoTrainer(_Additions, DPOTrainer):
    def use_reference(self, logprobs: Callable[[Sequence[Ints], Ints], Sequence[float]]) -> None:
        """Stand `logprobs(contexts, next_tokens)` in for the reference model."""

        def forward(input_ids: Tensor, labels: Tensor, **_: Any) -> FusedCausalLMOutput:
            places, contexts, targets = _labelled(input_ids, labels)
            values = torch.tensor(logprobs(contexts, targets), device=labels.device)
            return FusedCausalLMOutput(log_probs=_spread(values, places, labels))

        self.ref_model = forward


@contextmanager
def shared_prefixes(network: PreTrainedModel, budget: TokenBudget, anchor: Anchor | None) -> Iterator[None]:
    """Enter once the trainer is built. Leaving also removes the wrapper that TRL put on `forward`."""
    wrapped = network.forward

    def forward(*args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
        if not fused_lm_head:
            return wrapped(*args, **inputs)
        held = anchor.held if anchor else None
        return budget.fit(
            lambda: _label_logprobs(network, inputs["input_ids"], inputs["labels"], budget.tokens, held)
        )

    network.forward = forward
    try:
        yield
    finally:
        del network.forward
        if hasattr(network, "_hf_hook"):  # a device map wraps `forward` too, and that must stay
            network.forward = wrapped


def _label_logprobs(
    network: PreTrainedModel, input_ids: Tensor, labels: Tensor, budget: int, held: Held | None
) -> FusedCausalLMOutput:
    """The per-token fields of TRL's fused head, each (B, T - 1) and zero where there is no label.

    The anchor's positions ride along in the same pass, after the labelled ones.
    """
    places, contexts, targets = _labelled(input_ids, labels)
    if held:
        contexts, targets = contexts + held.contexts, np.pad(targets, (0, len(held.contexts)))

    def read(group: Ints) -> dict[str, Tensor]:
        logits = all_logits(network, [contexts[i] for i in group], budget)
        fields = _fields(logits, targets[group])
        if held:
            base = held.base_logprobs[np.maximum(group - len(places), 0)]
            fields["kl"] = kl_from(base, logits.log_softmax(dim=-1))
        return fields

    groups = PrefixTree(contexts).groups(budget)
    # Over budget, each group is computed again in the backward pass, so only one's activations are held.
    parts = [checkpoint(read, group, use_reentrant=False) if groups[1:] else read(group) for group in groups]
    order = np.argsort(np.concatenate(groups))
    fields = {name: torch.cat([part[name] for part in parts])[order] for name in parts[0]}
    if held:
        held.kl = fields.pop("kl")[len(places) :]
    spread = {name: _spread(values[: len(places)], places, labels) for name, values in fields.items()}
    return FusedCausalLMOutput(**spread, label_mask=labels[:, 1:] != IGNORED)


def _fields(logits: Tensor, targets: Ints) -> dict[str, Tensor]:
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
