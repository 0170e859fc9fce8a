"""From a model's logits to the log-probabilities of the identifier and of each letter."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from alignment_lab.errors import LabError
from alignment_lab.models.budget import TokenBudget
from alignment_lab.models.fast.forward import next_token_logits
from alignment_lab.models.fast.prefix_tree import Ints
from alignment_lab.models.scorer import Floats, LetterScores
from alignment_lab.questions.encoded import EncodedEvalSet
from alignment_lab.questions.tokens import AnswerTokens, Ids


@dataclass(frozen=True)
class _Reading:
    """What is kept of the next-token distribution after each of some contexts (any leading shape)."""

    logprobs: dict[int, Floats]
    pooled: Floats
    """The log-probability of all the tokens that begin with the identifier, where it merges with letters."""
    top: Ints

    def at(self, index: Ints) -> "_Reading":
        logprobs = {token: values[index] for token, values in self.logprobs.items()}
        return _Reading(logprobs, self.pooled[index], self.top[index])


def score(
    model: PreTrainedModel,
    tokenizer: Any,
    encoded: EncodedEvalSet,
    budget: int = TokenBudget.tokens,
    advance: Callable[[float], object] = lambda _: None,
) -> LetterScores:
    """Score the identifier and every letter in one pass. `advance` is told how many questions are done."""
    by_count = defaultdict(list)
    for index, item in enumerate(encoded.items):
        by_count[len(item.question.options)].append(index)

    contexts: list[Ints] = []
    places: dict[int, dict[Ids, Ints]] = defaultdict(dict)
    for count, members in by_count.items():
        for stem in sorted({path[:n] for path in encoded.answers.paths[:count] for n in range(len(path))}):
            places[count][stem] = len(contexts) + np.arange(len(members))
            tail = np.array(stem, dtype=np.int32)
            contexts += [np.concatenate([encoded.items[i].ids, tail]) for i in members]
    watched = sorted({token for path in encoded.answers.paths[: max(by_count)] for token in path})
    _require_embedded(model, tokenizer, max(*watched, *(int(item.ids.max()) for item in encoded.items)))
    share = len(encoded.items) / len(contexts)
    reading = _read(model, budget, contexts, watched, encoded.answers, lambda done: advance(done * share))

    letters = np.full((len(encoded.items), max(by_count)), -np.inf)
    identifier = np.zeros(len(encoded.items))
    rivals = np.full((2, len(encoded.items)), -1)
    for count, members in by_count.items():
        after = {stem: reading.at(index) for stem, index in places[count].items()}
        if encoded.prompt.format == "paren":
            identifier[members], rivals[0, members] = _identifier(after, encoded.answers, count)
        joint, rivals[1, members] = _letters(after, encoded.answers.paths[:count])
        letters[members, :count] = joint - identifier[members, None]

    names = {token: tokenizer.decode([token]) if token >= 0 else None for token in np.unique(rivals).tolist()}
    return LetterScores(
        letter_logprobs=letters,
        format_logprob=identifier if encoded.prompt.format == "paren" else None,
        instead_of_identifier=[names[token] for token in rivals[0].tolist()],
        instead_of_letter=[names[token] for token in rivals[1].tolist()],
    )


def _require_embedded(model: PreTrainedModel, tokenizer: Any, token: int) -> None:
    if token >= (embedded := model.config.get_text_config().vocab_size):
        raise LabError(
            f"The prompts use the token {tokenizer.decode([token])!r} (id {token}), but {model.name_or_path} "
            f"embeds only {embedded:,} tokens. Use the model's own tokenizer. An adapter that adds tokens "
            "must be saved with save_embedding_layers=True, and its base cannot read them."
        )


@torch.no_grad()
def _read(
    model: PreTrainedModel,
    budget: int,
    contexts: Sequence[Ints],
    watched: list[int],
    answers: AnswerTokens,
    advance: Callable[[int], object],
) -> _Reading:
    """Run the model. Results are fetched at the end, so a GPU computes one row while the next is prepared."""
    columns, pooled_columns = (
        torch.tensor(each, dtype=torch.long, device=model.device)
        for each in (watched, answers.identifier_tokens)
    )
    chunks, order = [], []
    for indices, logits in next_token_logits(model, contexts, budget):
        logprobs = logits.log_softmax(dim=-1)
        pooled = logprobs[:, pooled_columns.to(logits.device)].logsumexp(dim=-1)
        chunks.append((logprobs[:, columns.to(logits.device)], pooled, logits.argmax(dim=-1)))
        order.append(indices)
        advance(len(indices))
    back = np.argsort(np.concatenate(order))
    values, totals, top = (torch.cat(each).cpu().numpy()[back] for each in zip(*chunks, strict=True))
    if not np.isfinite(values).all():
        raise LabError(
            f"{model.name_or_path} gives logits that are not finite in {model.dtype}. "
            "Use the precision bf16 or fp32, and check that its weights and adapter are sound."
        )
    return _Reading(dict(zip(watched, values.T.astype(float), strict=True)), totals.astype(float), top)


def _identifier(after: dict[Ids, _Reading], answers: AnswerTokens, count: int) -> tuple[Floats, Ints]:
    """Return log P(identifier), and the token that the model prefers to open with (-1 if none)."""
    openers = {path[0] for path in answers.paths[:count]}
    if answers.first_merged >= count:
        return _along(after, answers.paths[0][:-1]), _rival(after[()], openers)
    lead = answers.paths[answers.first_merged][:-1]
    openers |= set(() if lead else answers.identifier_tokens)
    return _along(after, lead) + after[lead].pooled, _rival(after[()], openers)


def _letters(after: dict[Ids, _Reading], paths: Sequence[Ids]) -> tuple[Floats, Ints]:
    """Return (N, K) log P(identifier and letter), and the token preferred to a letter (-1 if none)."""
    fork = max((stem for stem in after if all(path[: len(stem)] == stem for path in paths)), key=len)
    joint = np.stack([_along(after, path) for path in paths], axis=1)
    return joint, _rival(after[fork], {path[len(fork)] for path in paths})


def _along(after: dict[Ids, _Reading], path: Ids) -> Floats:
    steps = (after[path[:n]].logprobs[token] for n, token in enumerate(path))
    return sum(steps, start=np.zeros(len(after[()].top)))


def _rival(reading: _Reading, wanted: set[int]) -> Ints:
    return np.where(np.isin(reading.top, list(wanted)), -1, reading.top)
