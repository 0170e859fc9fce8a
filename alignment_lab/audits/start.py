"""Which model a fine-tune started from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from alignment_lab.audits.fine_tune import FineTune
from alignment_lab.audits.folders import ADAPTER_CONFIG, adapter_setting, is_adapter
from alignment_lab.errors import LabError

_BASE_KEY = "base_model_name_or_path"
# These move part of the base's weights into the adapter. TRL's `ref` is then that part, not earlier tuning.
_TAKEN_FROM_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


@dataclass(frozen=True)
class Start:
    """The starting model: a hub name or a folder, perhaps with an adapter that was trained earlier."""

    model: str
    revision: str | None = None
    adapter: Path | None = None
    named_in: Path | None = None
    """The adapter configuration that `model` was read from, if the user did not name it."""
    notes: Sequence[str] = ()
    in_place_of: str | None = None
    """The base that the adapter names, if the user gave another."""


def find_start(fine_tune: FineTune, base: str | Path | None, revision: str | None) -> Start:
    """Take the start from `base`, which may itself be an adapter, or else from the fine-tune's adapter."""
    adapters = [each.folder for each in (*fine_tune.checkpoints, fine_tune.final) if each.is_adapter]
    reference = _reference(adapters[-1]) if adapters else None
    named = adapter_setting(adapters[-1], _BASE_KEY) if adapters else None
    if base is not None and is_adapter(folder := Path(base).expanduser()):
        start = _base_of(folder, revision, with_adapter=folder)
        if named and not _is_same(named, start.model):
            raise LabError(
                f"{fine_tune.name} is an adapter on {named}, but {base} is one on {start.model}, and the two "
                f"must share their base. Leave out --base to compare with {named}. If those are the same "
                f"weights, correct {_BASE_KEY} in {adapters[-1] / ADAPTER_CONFIG}."
            )
        return start
    if base is not None:
        if named and _is_same(named, base):
            named, revision = None, revision or adapter_setting(adapters[-1], "revision")
        notes = []
        if named:
            notes.append(
                f"The adapter names {named} as its base, and is scored on {base}. "
                "If those are not the same weights, the scores mean nothing."
            )
        if reference:
            notes.append(
                f"Training began from the adapter in {reference}, so the changes from {base} include that "
                "adapter's. To see this training's alone, leave out --base."
            )
        return Start(str(base), revision, notes=notes, in_place_of=named)
    if not adapters:
        raise LabError(
            f"{fine_tune.name} is a full model, which does not record what it was tuned from. "
            "Name the starting model with --base."
        )
    if not reference:
        return _base_of(adapters[-1], revision)
    note = (
        f"Training began from the adapter that TRL saved in {reference}, so step 0 includes it. "
        "To compare with the model under it, name that with --base."
    )
    return _base_of(adapters[-1], revision, reference, [note])


def _is_same(one: str, other: str | Path) -> bool:
    return Path(one).expanduser().resolve() == Path(other).expanduser().resolve()


def _base_of(
    adapter: Path, revision: str | None, with_adapter: Path | None = None, notes: Sequence[str] = ()
) -> Start:
    if not (name := adapter_setting(adapter, _BASE_KEY)):
        raise LabError(f"{adapter / ADAPTER_CONFIG} does not name its base. Name the model with --base.")
    revision = revision or adapter_setting(adapter, "revision")
    return Start(name, revision, with_adapter, adapter / ADAPTER_CONFIG, notes)


def _reference(adapter: Path) -> Path | None:
    """Find the frozen copy that DPOTrainer keeps of an adapter that it was given to train further."""
    initialisation = (adapter_setting(adapter, "init_lora_weights") or "").lower()
    is_earlier_tuning = is_adapter(adapter / "ref") and not initialisation.startswith(_TAKEN_FROM_BASE)
    return adapter / "ref" if is_earlier_tuning else None
