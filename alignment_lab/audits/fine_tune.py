"""Finding a fine-tune's checkpoints: in a Trainer's output folder, in one of our studies, or on the hub."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from alignment_lab.audits import folders
from alignment_lab.audits.folders import TRAINER_STATE, Checkpoint, Losses, TrainerState
from alignment_lab.errors import LabError
from alignment_lab.runs import layout
from alignment_lab.runs.model_ref import short_name
from alignment_lab.runs.training_record import TrainingRecord

_TRAINERS_FOLDER = re.compile(r"checkpoint-(\d+)")
_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "*.py", "adapter_model.*"]


@dataclass(frozen=True)
class FineTune:
    name: str
    checkpoints: Sequence[Checkpoint]
    """Those that are completely written, in the order of their steps."""
    final: Checkpoint
    """The one that the verdict is about: the last, unless the Trainer kept an earlier one as its best."""
    state: TrainerState | None = None
    """The latest record of the training."""
    notes: Sequence[str] = field(default_factory=list)
    """What was passed over or assumed, and why."""
    on_hub: bool = False

    def logged(self, key: str) -> Losses:
        return self.state.logged(key) if self.state else {}


def find_fine_tune(path: str | Path, revision: str | None = None) -> FineTune:
    """Read a Trainer's output folder, one checkpoint, an adapter or a tuned model."""
    folder = Path(path).expanduser()
    if folder.is_file():
        raise LabError(f"{path} is a file. Give the folder that holds it: {folder.parent}")
    if not folder.is_dir():
        return replace(_single(_downloaded(str(path), revision)), name=short_name(str(path)), on_hub=True)
    if saved := _numbered(folder):
        return _of_trainer(folder, saved)
    if steps := sorted((step, each) for each in folder.iterdir() if (step := layout.step_of(each))):
        return _of_study(folder, steps)
    return _single(folder)


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    matches = ((_TRAINERS_FOLDER.fullmatch(each.name), each) for each in folder.iterdir() if each.is_dir())
    return sorted((int(match[1]), each) for match, each in matches if match)


def _single(folder: Path) -> FineTune:
    if not folders.holds_weights(folder):
        raise _nothing_to_audit(folder)
    if not folders.is_whole(folder):
        raise LabError(
            f"{folder} is incomplete: its configuration or some of its weights are missing or cut short. "
            "If it is being written, wait. Otherwise save or copy it again."
        )
    state, record = TrainerState.read(folder), TrainingRecord.of_adapter(folder)
    named = _TRAINERS_FOLDER.fullmatch(folder.resolve().name)
    step = state.global_step if state else record.steps[-1] if record else int(named[1]) if named else None
    checkpoint = Checkpoint.at(folder, step or None)  # Step 0 stands for the starting model.
    return FineTune(folder.resolve().name, [checkpoint], checkpoint, state)


def _of_study(folder: Path, steps: Sequence[tuple[int, Path]]) -> FineTune:
    """Read one scheme and seed of a study. Its checkpoints appear whole or not at all."""
    checkpoints = [Checkpoint.at(each, step) for step, each in steps]
    log = TrainingRecord.load(folder / layout.TRAINING).log if (folder / layout.TRAINING).is_file() else []
    state = TrainerState.model_validate({"global_step": steps[-1][0], "log_history": log})
    return FineTune(folder.resolve().name, checkpoints, checkpoints[-1], state)


def _of_trainer(folder: Path, saved: Sequence[tuple[int, Path]]) -> FineTune:
    states: dict[Checkpoint, TrainerState] = {}
    notes = []
    for step, each in saved:
        if not ((state := TrainerState.read(each)) and folders.is_whole(each)):
            notes.append(f"{each.name} is passed over: its weights or its {TRAINER_STATE} are not all there.")
        elif step:
            states[Checkpoint.at(each, step)] = state
    if not states and folders.is_whole(folder):
        return replace(_single(folder), notes=notes)
    if not states:
        raise LabError(
            f"No checkpoint in {folder} is completely written: each lacks weights or its {TRAINER_STATE}. "
            f"If training is going on, wait for a save to end. If only {TRAINER_STATE} was removed, give "
            f"one checkpoint's folder, such as {saved[-1][1]}. Merge a sharded checkpoint first."
        )
    # The Trainer does not empty its folder, so a new training may lie among the remains of an older one.
    newest = max(states, key=lambda each: (folders.written_at(each.folder), each.step))
    strays = [each for each in states if states[each].contradicts(states[newest])]
    notes += [
        f"{each.folder.name} is passed over: its losses show that it comes from another training than "
        f"{newest.folder.name}, which was written later."
        for each in strays
    ]
    checkpoints = [each for each in states if each not in strays]
    state = states[checkpoints[-1]]
    found = FineTune(folder.resolve().name, checkpoints, checkpoints[-1], state, notes)
    return _with_top_model(found, folder, state) if folders.holds_weights(folder) else found


def _with_top_model(found: FineTune, folder: Path, state: TrainerState) -> FineTune:
    """Take account of the model that `trainer.save_model()` wrote beside the checkpoints."""
    last, top = found.final, f"The model at the top of {folder}"

    def noting(note: str) -> FineTune:
        return replace(found, notes=[*found.notes, note])

    if not folders.is_whole(folder):
        return noting(f"{top} is passed over: it is not completely written.")
    if folders.same_weights(folder, last.folder):
        return found
    for best in found.checkpoints:
        is_best = best.folder.name == Path(state.best_model_checkpoint or "").name
        if is_best and folders.same_weights(folder, best.folder):
            note = f"{top} is {best.folder.name}, the Trainer's best, so the verdict is about that one."
            return replace(noting(note), final=best)
    own = TrainerState.read(folder)
    if own and own.global_step >= state.global_step and not own.contradicts(state):
        state, step = own, own.global_step
    elif folders.written_at(folder) < folders.written_at(last.folder):
        return noting(f"{top} is passed over: it is older than {last.folder.name}.")
    else:
        step = max(state.max_steps, state.global_step)
        found = noting(f"{top} records no step. It is taken for step {step}, where training was to end.")
    final = Checkpoint.at(folder, step)
    earlier = [each for each in found.checkpoints if each.step != step]
    return replace(found, checkpoints=[*earlier, final], final=final, state=state)


def _downloaded(name: str, revision: str | None) -> Path:
    """Fetch a repository's own model or adapter, without the checkpoints in its folders."""
    from huggingface_hub import snapshot_download

    from alignment_lab.models.files import checkpoint_files, explained  # This imports transformers.

    with explained(name):
        folder = Path(
            snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns="*/*")
        )
        if not folders.is_adapter(folder):
            checkpoint_files(name, folder.name)
    return folder


def _nothing_to_audit(folder: Path) -> LabError:
    patterns = ["*/checkpoint-*", "*/*/checkpoint-*", "*/step-*", "*/*/step-*", "adapters/*/*/step-*"]
    patterns += [f"*/{folders.ADAPTER_CONFIG}", "*/config.json"]
    nearby = next((each.parent for pattern in patterns for each in sorted(folder.glob(pattern))), None)
    remedy = (
        "Give a Trainer's output_dir once it has saved (see save_steps), or a folder from save_pretrained."
    )
    return LabError(
        f"{folder} holds no checkpoint-N folders, no adapter and no model. "
        + (f"Did you mean {nearby}?" if nearby else remedy)
    )
