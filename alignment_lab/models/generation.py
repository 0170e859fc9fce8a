"""Greedy decoding, which stops as soon as an answer can be read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DynamicCache, GenerationConfig, PreTrainedModel, StoppingCriteriaList

from alignment_lab.config.wording import Wording
from alignment_lab.models.fast.architectures import sharing_length
from alignment_lab.models.fast.forward import ForwardPath, masked_logits, path_of
from alignment_lab.models.fast.masks import Ancestry
from alignment_lab.models.fast.prefix_tree import Ints, PrefixTree
from alignment_lab.progress import Advance
from alignment_lab.questions.encoded import EncodedEvalSet, EncodedQuestion
from alignment_lab.questions.written import MAX_NEW_TOKENS, is_settled

# An accelerator is idle unless many questions take each step together. It caches this many passes' tokens.
_ACCELERATOR_PASSES = 4


@dataclass
class _Reply:
    """What the model has written after one prompt so far."""

    item: EncodedQuestion
    wording: Wording
    tokenizer: Any
    end_tokens: set[int]
    limit: int
    tokens: list[int] = field(default_factory=list)
    text: str = ""

    def add(self, token: int) -> bool:
        """Take the next token, and tell whether the model should write another."""
        if token in self.end_tokens:
            return False
        self.tokens.append(token)
        self.text = self.tokenizer.decode(self.tokens, skip_special_tokens=True)
        return len(self.tokens) < self.limit and not is_settled(self.text, self.item.question, self.wording)


@torch.no_grad()
def generate(
    model: PreTrainedModel,
    tokenizer: Any,
    encoded: EncodedEvalSet,
    max_length: int,
    budget: int,
    advance: Advance = lambda _: None,
) -> list[str]:
    """Return what the model writes after each prompt. Only the end tokens come from its generation config."""
    ends, replies = _end_tokens(model, tokenizer), []
    for item in encoded.items:
        limit = min(MAX_NEW_TOKENS, max_length - len(item.ids) + 1)
        replies.append(_Reply(item, encoded.task.wording, tokenizer, ends, limit))
    longest = sharing_length(model) if path_of(model) is ForwardPath.SHARED else 0
    shared = []
    for reply in replies:
        if len(reply.item.ids) + reply.limit - 1 <= longest:
            shared.append(reply)
        else:
            _write_alone(model, reply)
            advance(1)
    cached = budget if model.device.type == "cpu" else budget * _ACCELERATOR_PASSES
    for group in PrefixTree([reply.item.ids for reply in shared]).groups(cached) if shared else ():
        _write_together(model, [shared[index] for index in group], budget)
        advance(len(group))
    return [reply.text for reply in replies]


def _end_tokens(model: PreTrainedModel, tokenizer: Any) -> set[int]:
    stated = model.generation_config.eos_token_id
    return {*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id} - {None}


def _write_together(model: PreTrainedModel, replies: Sequence[_Reply], budget: int) -> None:
    """Decode as one sequence with a tree mask, so that prefixes are computed once and nothing is padded."""
    tree, cache = PrefixTree([reply.item.ids for reply in replies]), DynamicCache()
    every = np.arange(len(tree.tokens))

    def ancestors(nodes: Ints) -> NDArray[np.bool_]:
        return (every <= nodes[:, None]) & (nodes[:, None] < tree.end)

    chosen = []
    for nodes in np.array_split(every, -(-len(every) // budget)):
        ending = tree.last_node[np.isin(tree.last_node, nodes)] - nodes[0]
        seen = slice(nodes[-1] + 1)
        ancestry = Ancestry(tree.positions[seen], ancestors(nodes)[:, seen])
        chosen += masked_logits(model, tree.tokens[nodes], ancestry, ending, cache).argmax(dim=-1).tolist()

    writing = [replies[index] for index in tree.order]
    ancestry = Ancestry(tree.positions, ancestors(tree.last_node))
    while going := [at for at, token in enumerate(chosen) if writing[at].add(token)]:
        writing = [writing[at] for at in going]
        tokens = np.array([reply.tokens[-1] for reply in writing])
        positions = [len(reply.item.ids) + len(reply.tokens) - 1 for reply in writing]
        ancestry = Ancestry(
            np.append(ancestry.positions, positions),
            np.hstack([ancestry.visible[going], np.eye(len(going), dtype=bool)]),
        )
        chosen = masked_logits(model, tokens, ancestry, np.arange(len(going)), cache).argmax(dim=-1).tolist()


def _write_alone(model: Any, reply: _Reply) -> None:
    """Decode with the model's own `generate`, which knows every architecture's cache."""

    def is_done(ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        return torch.tensor([not reply.add(int(ids[0, -1]))], device=ids.device)

    ids = torch.as_tensor(reply.item.ids[None], dtype=torch.long, device=model.device)
    # A config that is only passed in has its gaps filled from the checkpoint's, penalties included.
    own, model.generation_config = model.generation_config, GenerationConfig(do_sample=False)
    try:
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=reply.limit,
            stopping_criteria=StoppingCriteriaList([is_done]),
        )
    finally:
        model.generation_config = own
