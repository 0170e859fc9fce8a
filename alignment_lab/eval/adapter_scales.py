"""One adapter at several shares of its strength, on one load of its base."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from alignment_lab.config.keywords import config_of
from alignment_lab.config.recipe import Distinct, NotEmpty
from alignment_lab.config.schema import Config, Several
from alignment_lab.eval.model_source import AnyModel, ModelSource
from alignment_lab.runs.run import Run

SCALE = "adapter_scale"
"""The keyword, and the key in a scaled model's `variant`."""


class _Scales(Config):
    adapter_scale: Annotated[Several[float], NotEmpty, Distinct]


def scaled_sources(model: Any, keywords: Mapping[str, Any], command: str) -> list[ModelSource]:
    """Check a command's `model` as `ModelSource.of` does, and return a source for each scale, rising.

    `adapter_scale` may be None, a number, several numbers, or text such as "0,0.5,1".
    """
    scales: Sequence[float | None] = [None]
    if keywords.get(SCALE) is not None:
        scales = sorted(config_of(_Scales, keywords, command).adapter_scale)
    return [ModelSource.of(model, {**keywords, SCALE: scale}, command) for scale in scales]


def open_scaled(sources: Sequence[ModelSource], run: Run | None = None) -> Sequence[AnyModel]:
    """Open the sources of `scaled_sources`, which then share their base's weights in memory.

    Among several, each is named with its scale, and scale 0 is the base, which the others are paired with.
    """
    if len(sources) == 1:
        return [sources[0].open_any(run)]
    from alignment_lab.models.local import LocalScorer
    from alignment_lab.models.saved_adapters import SavedAdapter

    whole, opened = replace(sources[0], scale=1.0).open(run), []
    whole.model.require_device()
    for source in sources:
        assert source.adapter
        SavedAdapter(
            source.adapter, source.scale
        )  # Refuses what cannot be scaled, before anything is scored.
        scaled = replace(whole, scorer=LocalScorer(whole.model, source.adapter, source.scale))
        each = scaled if source.scale else whole.without_adapter()
        opened.append(replace(each, ref=replace(each.ref, variant={**each.ref.variant, SCALE: source.scale})))
    return opened
