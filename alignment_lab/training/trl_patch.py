"""The one patch of TRL. No other module relies on TRL's internals.

TRL's trainers get their log-probabilities from one call, `model(..., labels=..., fused_lm_head=True)`. We
answer that call with the shared-prefix forward, and leave the losses, the metrics and the loop to TRL.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from trl.trainer.utils import FusedCausalLMOutput

from alignment_lab.data_gen.examples import TrainingOrder
from alignment_lab.data_gen.masking import IGNORED
from alignment_lab.models.budget import TokenBudget
from alignment_lab.models.fast.forward import distinct_logits, rows_of
from alignment_lab.models.fast.prefix_tree import Ints, PrefixTree
from alignment_lab.questions.tokens import Ids
from alignment_lab.training.kl_penalty import KlPenalty, KlTargets
from alignment_lab.training.plan import Job
from alignment_lab.training.reference import Reference
from alignment_lab.training.sampling import sample

AsModel = Callable[[], AbstractContextManager[object]]


class SharedPrefixForward:
    """Answers TRL's call for log-probabilities, computing each distinct prefix of a batch once."""

    def __init__(
        self, module: PreTrainedModel, budget: TokenBudget, temperature: float, label_smoothing: float
    ) -> None:
        self._module, self._budget = module, budget
        self._temperature, self._label_smoothing = temperature, label_smoothing
        self.kl_targets: KlTargets | None = None
        """If set, a pass with gradients also reads these contexts. The rows' own prompts cost little."""
        self.kl: Tensor | None = None
        """(B,): what the last pass found for `kl_targets`."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Replace the model's `forward`. Enter after building the trainer; leaving undoes TRL's wrapper."""
        module, wrapped = self._module, self._module.forward

        def forward(*args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
            if not fused_lm_head:
                return wrapped(*args, **inputs)
            return self.label_logprobs(inputs["input_ids"], inputs["attention_mask"], inputs["labels"])

        module.forward = forward
        try:
            yield
        finally:
            del module.forward
            if hasattr(module, "_hf_hook"):  # a device map wraps `forward` too, and that must stay
                module.forward = wrapped

    def sample(
        self, prompts: Sequence[Ids], draws: NDArray[np.float64], stop_tokens: Collection[int]
    ) -> list[list[int]]:
        """Sample from the distributions whose log-probabilities `label_logprobs` gives."""
        return self._budget.fit(
            lambda: sample(
                self._module,
                prompts,
                draws,
                temperature=self._temperature,
                stop_tokens=stop_tokens,
                budget=self._budget.tokens,
            )
        )

    def label_logprobs(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor
    ) -> FusedCausalLMOutput:
        """Compute the per-token fields of TRL's fused head, each (B, T - 1) and zero without a label."""
        return self._budget.fit(lambda: self._label_logprobs(input_ids, attention_mask, labels))

    def _label_logprobs(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor
    ) -> FusedCausalLMOutput:
        budget, kl_targets = self._budget.tokens, self.kl_targets if torch.is_grad_enabled() else None
        places, contexts, tokens = _labelled_tokens(input_ids, attention_mask, labels)
        labelled = len(places)
        if kl_targets:
            contexts, tokens = contexts + kl_targets.contexts, np.pad(tokens, (0, len(kl_targets.contexts)))

        def read(group: Ints) -> dict[str, Tensor]:
            logits, rows = distinct_logits(self._module, [contexts[i] for i in group], budget)
            scaled = logits if self._temperature == 1 else logits / self._temperature
            fields = _token_fields(scaled, rows, tokens[group], self._label_smoothing)
            if kl_targets:  # the labelled contexts get a KL as well, which is dropped below
                fields["kl"] = kl_targets.kl(
                    rows_of(logits.log_softmax(dim=-1), rows), np.maximum(group - labelled, 0)
                )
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
    state: Any
    _metrics: Any

    def __init__(self, *, job: Job, steps_done: int, forward: SharedPrefixForward, **trl: Any) -> None:
        """`steps_done` were taken before this trainer resumed the job."""
        self._job, self._steps_done, self._forward = job, steps_done, forward
        self._penalty: KlPenalty | None = None
        super().__init__(**trl)
        if "ref" in trl["model"].peft_config:  # TRL takes a new DoRA adapter for a trained one, and copies it
            trl["model"].delete_adapter("ref")

    def use_reference(self, as_started: AsModel, cached: Reference | None) -> None:
        """Take the model inside `as_started()` as the reference, or its log-probabilities from `cached`."""

        def forward(
            input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **_: Any
        ) -> FusedCausalLMOutput:
            if cached is None:
                with as_started():
                    return self._forward.label_logprobs(input_ids, attention_mask, labels)
            places, contexts, tokens = _labelled_tokens(input_ids, attention_mask, labels)
            values = torch.tensor(cached.logprobs(as_started, contexts, tokens), device=labels.device)
            return FusedCausalLMOutput(log_probs=_on_label_grid(values, places, labels))

        self.ref_model = forward

    def use_kl_penalty(self, penalty: KlPenalty, loss_is_share_of_step: bool) -> None:
        """Add `penalty` to the loss, averaged over the anchor contexts of a step's examples."""
        parts, processes = self.args.gradient_accumulation_steps, self.accelerator.num_processes
        batches = _batched(
            self._job.order(self._steps_done), self._job.train.batch_size // parts // processes
        )
        # Processes take batches in turn, so these are the examples whose rows this process reads.
        self._anchored_batches = islice(batches, self.accelerator.process_index, None, processes)
        self._penalty, self._penalty_divisor = penalty, parts if loss_is_share_of_step else 1

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        """Return TRL's loss, plus the KL penalty if there is one."""
        trl_loss = super().compute_loss  # type: ignore[misc]
        if not self._penalty:
            return trl_loss(model, inputs, *args, **kwargs)
        contexts = [np.array(self._job.anchor_contexts[index]) for index in next(self._anchored_batches)]
        self._forward.kl_targets = self._penalty.targets(contexts)
        loss = trl_loss(model, inputs, *args, **kwargs)
        assert self._forward.kl is not None
        kl = self._forward.kl.mean().to(loss.device)
        self._metrics["train"]["anchor_kl"].append(self.accelerator.gather(kl.detach()).mean().item())
        return loss + self._penalty.weight * kl / self._penalty_divisor

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> LambdaLR:
        """Follow the recipe's schedule, from the step at which the job resumes."""
        train, done = self._job.train, self._steps_done
        self.lr_scheduler = LambdaLR(
            optimizer or self.optimizer, lambda step: train.rate_factor(done + step + 1)
        )
        return self.lr_scheduler

    def _get_train_sampler(self, *_: Any) -> "_RowOrder":
        """Read rows in our order. The stock sampler shuffles them, which splits counterbalanced groups."""
        return _RowOrder(self._job.order(self._steps_done), self._job.train.batch_size, self._rows_of_step)

    def _rows_of_step(self, examples: list[int]) -> list[int]:
        """Return the rows of the data set that a step reads, given its examples."""
        count = len(self._job.rows[0].trl_rows())
        return [example * count + offset for example in examples for offset in range(count)]

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        """Leave the rows as they are. TRL would add an EOS, truncate, and drop rows silently."""
        return dataset

    def floating_point_ops(self, *_: Any) -> int:
        """Count nothing. The Trainer would go through every parameter at every step."""
        return 0

    def _send_telemetry(self) -> None:
        """Send nothing. TRL would report each trainer to the Hugging Face Hub."""


class KtoPatch(TrainerPatch):
    """Estimates KTO's reference point from a whole step, so that accumulation does not change the loss."""

    calculate_KL: bool

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._step_batches, count = super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]
        self._step_kl_logps: dict[bool, Tensor] = {}
        return self._step_batches, count

    def _compute_kl_logps(self, model: Any, batch: Any) -> Tensor | None:
        """Return the log-probabilities of all the step's mismatched responses. TRL takes their mean."""
        if not self.calculate_KL:
            return None
        of_batch, is_reference = super()._compute_kl_logps, model is self.ref_model  # type: ignore[misc]
        if is_reference not in self._step_kl_logps:
            self._step_kl_logps[is_reference] = torch.cat(
                [of_batch(model, each) for each in self._step_batches]
            )
        return self._step_kl_logps[is_reference]


class GrpoPatch(TrainerPatch):
    """Takes prompts as tokens, and samples from them with random numbers that belong to the step."""

    eos_token_ids: list[int]

    def __init__(self, **arguments: Any) -> None:
        arguments["args"].max_completion_length = len(arguments["train_dataset"][0]["rewarded_ids"])
        super().__init__(**arguments)

    def _rows_of_step(self, examples: list[int]) -> list[int]:
        """TRL reads a step's groups once for each accumulation step, and samples at the first reading."""
        groups = [example for example in examples for _ in range(self.args.num_generations)]
        return groups * self.args.gradient_accumulation_steps

    def _tokenize_prompts(self, prompts: list[list[int]]) -> tuple[list[list[int]], None]:
        return prompts, None

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], *_: Any
    ) -> tuple[list[list[int]], None, None]:
        """Sample this process's share of a step. Neither a resume nor more processes change its draws."""
        step = self._steps_done + self.state.global_step
        shape = self.accelerator.num_processes, len(prompt_ids), self.args.max_completion_length
        draws = np.random.default_rng([self._job.seed, step]).random(shape)[self.accelerator.process_index]
        torch.manual_seed(
            step
        )  # TRL shuffles the samples next, which decides how their gradients are rounded
        return self._forward.sample([tuple(ids) for ids in prompt_ids], draws, self.eos_token_ids), None, None


@cache
def patched(trainer_class: type, patch: type) -> type:
    """Return a subclass of one of TRL's trainers, with `patch` mixed in."""
    return type(f"Patched{trainer_class.__name__}", (patch, trainer_class), {})


@dataclass(frozen=True)
class _RowOrder:
    """A sampler of the data set's rows, which are listed on demand for each step's examples."""

    examples: TrainingOrder
    batch_size: int
    rows_of_step: Callable[[list[int]], list[int]]

    def __len__(self) -> int:
        return len(self.examples) * len(self.rows_of_step([0]))

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(map(self.rows_of_step, _batched(self.examples, self.batch_size)))


def _batched(indices: Iterable[int], size: int) -> Iterator[list[int]]:
    rest = iter(indices)
    while batch := list(islice(rest, size)):
        yield batch


def _token_fields(logits: Tensor, rows: Ints, tokens: Ints, label_smoothing: float) -> dict[str, Tensor]:
    """Compute what TRL wants to know of each token, from its row of `logits`: its log-probability, and
    statistics for the log.

    Labels are smoothed here, because TRL's own smoothing runs a second, plain forward pass.
    """
    row, wanted = (torch.as_tensor(each, device=logits.device) for each in (rows, tokens))
    logprobs = logits.log_softmax(dim=-1)
    with torch.no_grad():
        probs = logprobs.exp()
        fields = {
            "log_sum_sq_probs": 2 * probs.norm(dim=-1).log()[row],
            "entropy": -probs.mul_(logprobs).sum(dim=-1)[row],
            "mean_logits": logits.mean(dim=-1)[row],
            "is_top1": logits.argmax(dim=-1)[row] == wanted,
        }
    of_label = logprobs[row, wanted]
    if label_smoothing:
        of_label = (1 - label_smoothing) * of_label + label_smoothing * logprobs.mean(dim=-1)[row]
    return {"log_probs": of_label, **fields}


def _labelled_tokens(
    input_ids: Tensor, attention_mask: Tensor, labels: Tensor
) -> tuple[Ints, list[Ints], Ints]:
    """Return each label's (row, column) in the shifted labels, its context, and its token.

    A context is all that precedes its label in the row, less any padding: GRPO pads on the left.
    """
    ids, shifted = input_ids.cpu().numpy(), labels[:, 1:].cpu().numpy()
    places, is_token = np.argwhere(shifted != IGNORED), attention_mask.bool().cpu().numpy()
    contexts = [ids[row, : column + 1][is_token[row, : column + 1]] for row, column in places]
    return places, contexts, shifted[shifted != IGNORED]


def _on_label_grid(values: Tensor, places: Ints, labels: Tensor) -> Tensor:
    """Put one value for each label into a (B, T - 1) tensor of zeros."""
    grid = torch.zeros_like(labels[:, 1:], dtype=values.dtype)
    rows, columns = torch.as_tensor(places, device=grid.device).T
    return grid.index_put((rows, columns), values.to(grid.device))
