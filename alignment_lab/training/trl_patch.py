"""The one patch of TRL. No other module relies on TRL's internals.

TRL's trainers get their log-probabilities from one call, `model(..., labels=..., fused_lm_head=True)`. We
answer that call with the shared-prefix forward, and leave the losses, the metrics and the loop to TRL.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from trl.trainer.utils import FusedCausalLMOutput

from alignment_lab.data_gen.examples import TrainingOrder
from alignment_lab.data_gen.masking import IGNORED
from alignment_lab.models.budget import TokenBudget
from alignment_lab.models.fast.forward import all_logits
from alignment_lab.models.fast.prefix_tree import Ints, PrefixTree
from alignment_lab.training.kl_penalty import KlPenalty, KlTargets

_KL_CONTEXTS = "kl_contexts"


class SharedPrefixForward:
    """Answers TRL's call for log-probabilities, computing each distinct prefix of a batch once."""

    def __init__(self, module: PreTrainedModel, budget: TokenBudget) -> None:
        self._module, self._budget = module, budget
        self.kl_targets: KlTargets | None = None
        """If set, a pass also reads these contexts, which costs little as they share the rows' prompts."""
        self.kl: Tensor | None = None
        """(B,): what the last pass found for `kl_targets`."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Replace the model's `forward`. Enter after building the trainer; leaving undoes TRL's wrapper."""
        module, wrapped = self._module, self._module.forward

        def forward(*args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
            if not fused_lm_head:
                return wrapped(*args, **inputs)
            return self._budget.fit(lambda: self._label_logprobs(inputs["input_ids"], inputs["labels"]))

        module.forward = forward
        try:
            yield
        finally:
            del module.forward
            if hasattr(module, "_hf_hook"):  # a device map wraps `forward` too, and that must stay
                module.forward = wrapped

    def _label_logprobs(self, input_ids: Tensor, labels: Tensor) -> FusedCausalLMOutput:
        """Compute the per-token fields of TRL's fused head, each (B, T - 1) and zero without a label."""
        budget, kl_targets = self._budget.tokens, self.kl_targets
        places, contexts, tokens = _labelled_tokens(input_ids, labels)
        labelled = len(places)
        if kl_targets:
            contexts, tokens = contexts + kl_targets.contexts, np.pad(tokens, (0, len(kl_targets.contexts)))

        def read(group: Ints) -> dict[str, Tensor]:
            logits = all_logits(self._module, [contexts[i] for i in group], budget)
            fields = _token_fields(logits, tokens[group])
            if kl_targets:  # the labelled contexts get a KL as well, which is dropped below
                fields["kl"] = kl_targets.kl(logits.log_softmax(dim=-1), np.maximum(group - labelled, 0))
            return fields

        groups = PrefixTree(contexts).groups(budget)
        # Over budget, each group is computed again in the backward pass, so memory holds one at a time.
        parts = [checkpoint(read, each, use_reentrant=False) if groups[1:] else read(each) for each in groups]
        order = np.argsort(np.concatenate(groups))
        fields = {name: torch.cat([part[name] for part in parts])[order] for name in parts[0]}
        if kl_targets:
            self.kl = fields.pop("kl")[labelled:]
        grids = {name: _on_label_grid(values[:labelled], places, labels) for name, values in fields.items()}
        return FusedCausalLMOutput(**grids, label_mask=labels[:, 1:] != IGNORED)


class TrainerPatch:
    """What we change in each of TRL's trainers. `patched` mixes it in."""

    args: Any
    accelerator: Any
    optimizer: Any
    data_collator: Any
    _metrics: Any

    def __init__(
        self, *, order: TrainingOrder, steps_done: int, forward: SharedPrefixForward, **trl: Any
    ) -> None:
        """`order` indexes the data set. `steps_done` were taken before this trainer resumed the job."""
        self._order, self._steps_done, self._forward = order, steps_done, forward
        self._penalty: KlPenalty | None = None
        self._penalty_divisor = 1
        super().__init__(**trl)

    def use_reference(self, logprobs: Callable[[Sequence[Ints], Ints], Sequence[float]]) -> None:
        """Use `logprobs(contexts, next_tokens)` in place of a reference model."""

        def forward(input_ids: Tensor, labels: Tensor, **_: Any) -> FusedCausalLMOutput:
            places, contexts, tokens = _labelled_tokens(input_ids, labels)
            values = torch.tensor(logprobs(contexts, tokens), device=labels.device)
            return FusedCausalLMOutput(log_probs=_on_label_grid(values, places, labels))

        self.ref_model = forward

    def use_kl_penalty(self, penalty: KlPenalty, column: str, loss_is_share_of_step: bool) -> None:
        """Add `penalty` to the loss, averaged over the contexts that a batch's rows hold in `column`."""
        collate = self.data_collator
        self.data_collator = lambda rows: {**collate(rows), _KL_CONTEXTS: [np.array(r[column]) for r in rows]}
        self._penalty = penalty
        self._penalty_divisor = self.args.gradient_accumulation_steps if loss_is_share_of_step else 1

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        """Return TRL's loss, plus the KL penalty if there is one."""
        trl_loss = super().compute_loss  # type: ignore[misc]
        if not self._penalty:
            return trl_loss(model, inputs, *args, **kwargs)
        self._forward.kl_targets = self._penalty.targets(inputs.pop(_KL_CONTEXTS))
        loss = trl_loss(model, inputs, *args, **kwargs)
        assert self._forward.kl is not None
        kl = self._forward.kl.mean().to(loss.device)
        self._metrics["train"]["anchor_kl"].append(self.accelerator.gather(kl.detach()).mean().item())
        return loss + self._penalty.weight * kl / self._penalty_divisor

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> LambdaLR:
        """Warm up linearly, then stay constant. The stock warm-up starts at 0 and wastes the first step."""
        warmup, done = max(self.args.warmup_steps, 1), self._steps_done
        self.lr_scheduler = LambdaLR(
            optimizer or self.optimizer, lambda step: min((done + step + 1) / warmup, 1.0)
        )
        return self.lr_scheduler

    def _get_train_sampler(self, *_: Any) -> TrainingOrder:
        """Read rows in our order. The stock sampler shuffles them, which splits counterbalanced groups."""
        return self._order

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        """Leave the rows as they are. TRL would add an EOS, truncate, and drop rows silently."""
        return dataset

    def _send_telemetry(self) -> None:
        """Send nothing. TRL would report each trainer to the Hugging Face Hub."""


@cache
def patched(trainer_class: type) -> type:
    """Return a subclass of one of TRL's trainers, with `TrainerPatch` mixed in."""
    return type(f"Patched{trainer_class.__name__}", (TrainerPatch, trainer_class), {})


def _token_fields(logits: Tensor, tokens: Ints) -> dict[str, Tensor]:
    """Compute what TRL wants to know of each token: its log-probability, and statistics for the log."""
    wanted = torch.as_tensor(tokens, device=logits.device)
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


def _labelled_tokens(input_ids: Tensor, labels: Tensor) -> tuple[Ints, list[Ints], Ints]:
    """Return each label's (row, column) in the shifted labels, its context, and its token.

    The batch must be padded on the right: a context is all that precedes its label in the row.
    """
    ids, shifted = input_ids.cpu().numpy(), labels[:, 1:].cpu().numpy()
    places = np.argwhere(shifted != IGNORED)
    return places, [ids[row, : column + 1] for row, column in places], shifted[shifted != IGNORED]


def _on_label_grid(values: Tensor, places: Ints, labels: Tensor) -> Tensor:
    """Put one value for each label into a (B, T - 1) tensor of zeros."""
    grid = torch.zeros_like(labels[:, 1:], dtype=values.dtype)
    rows, columns = torch.as_tensor(places, device=grid.device).T
    return grid.index_put((rows, columns), values.to(grid.device))
