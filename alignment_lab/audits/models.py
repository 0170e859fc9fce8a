"""The starting model and the checkpoints as scorers that are given the same prompts."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from alignment_lab.audits.fine_tune import FineTune
from alignment_lab.audits.folders import Checkpoint
from alignment_lab.audits.start import Start
from alignment_lab.config.recipe import ModelConfig
from alignment_lab.errors import LabError
from alignment_lab.eval.model_source import ModelSource
from alignment_lab.models.digests import tokenizer_digest
from alignment_lab.models.files import explained
from alignment_lab.models.loading import Model
from alignment_lab.models.local import LocalScorer
from alignment_lab.models.tokenizers import load_tokenizer
from alignment_lab.questions.encoded import EncodedEvalSet
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.runs.model_ref import BASE, ModelRef
from alignment_lab.runs.run import Run
from alignment_lab.runs.training_record import model_ref

_START = "start"
"""The scheme of a starting model that has an adapter."""
_SHAPE = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads"),
)


class AuditedModels:
    """Opens the small files of the start and of the final checkpoint. Weights load when they are scored.

    Adapters share one copy of their base. Any other model is freed before the next one loads.
    """

    def __init__(self, fine_tune: FineTune, start: Start, config: ModelConfig, run: Run, chat: bool) -> None:
        self._fine_tune, final = fine_tune, fine_tune.final
        self._scorers: dict[Checkpoint, LocalScorer] = {}
        self._loaded: Model | None = None
        self._base = base = _open_base(
            start, config, run, final.folder if final.is_adapter else start.adapter
        )
        if start.in_place_of and Path(start.in_place_of, "config.json").is_file():
            # An adapter that lists its layers one by one would attach to a deeper model without complaint.
            with explained(start.in_place_of):
                named = AutoConfig.from_pretrained(
                    start.in_place_of, trust_remote_code=config.trust_remote_code
                )
            _require_same_shape(final.folder, named, base)
        own = load_tokenizer(base.name, base.commit, config.trust_remote_code, start.adapter)
        if not final.is_adapter:  # An adapter's tokenizer came with `base`.
            base.tokenizer = load_tokenizer(base.name, base.commit, config.trust_remote_code, final.folder)
        self._tokenizer = tuned = base.tokenizer
        tuned.chat_template = tuned.chat_template or own.chat_template
        self.notes = list(_differences(own, tuned, chat))
        self.same_chat_tokens = not chat or tokenizer_digest(own) == tokenizer_digest(tuned)
        own.chat_template = _template_for(own, tuned)

        self.start = LocalScorer(_WithTokenizer(base, own), start.adapter)
        self.start_ref = ModelRef(base.name, _START if start.adapter else BASE, adapter=start.adapter)
        self._tuned_ref = replace(self._named(final), parent=self.start_ref)

    def ref(self, step: int | None) -> ModelRef:
        return replace(self._tuned_ref, step=step)

    def scorer(self, checkpoint: Checkpoint) -> LocalScorer:
        if checkpoint not in self._scorers:
            self._scorers[checkpoint] = (
                LocalScorer(self._base, checkpoint.folder)
                if checkpoint.is_adapter
                else LocalScorer(self._full_model(checkpoint.folder))
            )
        return self._scorers[checkpoint]

    def make_room_for(self, scorer: LocalScorer) -> None:
        """Free the model that was scored last, unless `scorer` runs on the same weights."""
        needed = self._base if scorer is self.start else scorer.model
        if self._loaded and self._loaded is not needed:
            self._loaded.release()
        self._loaded = needed

    def release(self) -> None:
        if self._loaded:
            self._loaded.release()

    def encode(self, eval_set: EvalSet) -> tuple[EncodedEvalSet, EncodedEvalSet]:
        """Encode the same text for the start and for the checkpoints, each with its own tokenizer.

        If a prompt is too long for only one of them, its question is skipped for both.
        """
        start, tuned = self.start.encode(eval_set), self.scorer(self._fine_tune.final).encode(eval_set)
        prompts = {item.question.id: item.prompt for item in start.items}
        same = {item.question.id for item in tuned.items if prompts.get(item.question.id) == item.prompt}
        if not same:
            raise LabError(
                f"{self._fine_tune.name} and {self._base.name} cannot be given the same prompts for "
                f"{eval_set.task.name}. Use --style plain, or fewer shots."
            )
        skipped = tuple(each.id for each in eval_set.task.questions if each.id not in same)

        def kept(encoded: EncodedEvalSet) -> EncodedEvalSet:
            items = tuple(item for item in encoded.items if item.question.id in same)
            return replace(encoded, items=items, skipped=skipped)

        return kept(start), kept(tuned)

    def _named(self, final: Checkpoint) -> ModelRef:
        """Name the fine-tune by its record if we trained it, and otherwise after its folder."""
        known = model_ref(self._base.name, final.folder)
        if final.is_adapter and known.seed is not None:
            return replace(known, adapter=None)
        name = self._fine_tune.name
        model = self._base.name if final.is_adapter else name
        return ModelRef(model, "tuned" if name in (BASE, _START) else name)

    def _full_model(self, folder: Path) -> Model:
        base = self._base
        config = base.settings.model_copy(update={"name": str(folder), "revision": None})
        model = Model(config, tokenizer=self._tokenizer)
        _require_same_shape(folder, model.config, base)
        if str(model.precision) != str(base.precision):
            raise LabError(
                f"{folder} would be scored in {model.precision} and {base.name} in {base.precision}, and the "
                "difference would count as drift. Give a --base that is stored alike, or set --precision."
            )
        return model


class _WithTokenizer(Model):
    """Another model's weights, which are loaded once for both, read through another tokenizer."""

    def __init__(self, model: Model, tokenizer: Any) -> None:
        vars(self).update(vars(model), tokenizer=tokenizer)
        self._model = model

    @property
    def weights(self) -> str:
        return self._model.weights

    @contextmanager
    def for_scoring(self, adapter: Path | None = None, scale: float = 1.0) -> Iterator[Any]:
        with self._model.for_scoring(adapter, scale) as module:
            yield module

    def release(self) -> None:
        self._model.release()


def _open_base(start: Start, config: ModelConfig, run: Run, adapter: Path | None) -> Model:
    try:
        model = ModelSource(config, adapter).open(run).model
    except LabError as error:
        if not start.named_in:
            raise
        raise LabError(
            f"{error}\n{start.named_in} names {start.model} as the starting model. "
            "If that has moved, or is the wrong one, give it with --base."
        ) from error
    model.require_device()
    return model


def _require_same_shape(folder: Path, config: Any, base: Model) -> None:
    """Check that `config`, which describes the model that was tuned, describes `base` too."""
    ours, theirs = config.get_text_config(), base.config.get_text_config()
    for key in _SHAPE:
        if (found := getattr(ours, key, None)) != (wanted := getattr(theirs, key, None)):
            raise LabError(
                f"{folder} does not fit {base.name}: its {key} is {found}, and not {wanted}. "
                "Give --base the model that it was tuned from."
            )


def _template_for(own: Any, tuned: Any) -> str | None:
    """Return the fine-tune's chat template in a form that writes the same text with the start's tokenizer.

    Templates write variables such as `eos_token`, whose values a fine-tune often changes.
    """
    if not tuned.chat_template:
        return None
    changed = {
        name: token for name, token in tuned.special_tokens_map.items() if token != getattr(own, name, None)
    }
    template = tuned.get_chat_template()
    assignments = (
        f"{{% set {name} = {json.dumps(token, ensure_ascii=False)} %}}"
        for name, token in changed.items()
        if name in template
    )
    return "".join(assignments) + template


def _differences(own: Any, tuned: Any, chat: bool) -> Iterator[str]:
    """Say how the tokenizer that was saved with the fine-tune differs from the start's."""
    ours, theirs = own.get_vocab(), tuned.get_vocab()
    if ours.items() - theirs.items():
        yield "The fine-tune has another vocabulary than the start. Each reads the same text in its own."
    elif added := len(theirs) - len(ours):
        yield (
            f"The fine-tune's tokenizer has {added} more token{'s' * (added > 1)} than the start's. "
            "Both models get the same text, and the start reads those in pieces."
        )
    elif own.encode("a") != tuned.encode("a"):
        yield "The fine-tune's tokenizer puts other special tokens around a text. Each model gets its own."
    if chat and own.chat_template != tuned.chat_template:
        yield "Both models get the chat template that was saved with the fine-tune, which is not the start's."
