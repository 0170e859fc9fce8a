"""audit.json: what an audit's report needs besides the scores."""

from typing import Self

from pydantic import BaseModel

from alignment_lab.audits.folders import Losses
from alignment_lab.runs import layout
from alignment_lab.runs.run import Run
from alignment_lab.storage import stored_json, write_json


class AuditRecord(BaseModel):
    format_version: int = layout.FORMAT_VERSION
    loss: Losses = {}
    eval_loss: Losses = {}
    """Both as the Trainer logged them."""
    notes: list[str] = []
    """What was passed over or assumed, and why."""
    limit: int
    fail_above: float | None = None
    command: list[str] = []
    """The words of the command that repeats the audit, without `--limit` and `--locate`."""
    model_options: list[str] = []
    """The options that give another command the final checkpoint and its base."""
    question_options: list[str] = []
    """The options that give it the same tasks and prompts."""
    can_undo: bool = True
    """Whether `calibrate --method undo` can give the same start the same prompts."""
    tokenizer_copy: tuple[str, str] | None = None
    """If the final checkpoint is a full model saved without a tokenizer: the start, and that checkpoint."""
    available: dict[str, int] = {}
    """How many questions each task has in all."""

    @classmethod
    def load(cls, run: Run) -> Self:
        with stored_json(run.path / layout.AUDIT, layout.FORMAT_VERSION) as content:
            return cls.model_validate(content)

    def save(self, run: Run) -> None:
        write_json(run.path / layout.AUDIT, self.model_dump(mode="json"))
