"""What to run after an audit, as commands that can be pasted."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from alignment_lab.audits.power import is_undecided, questions_needed
from alignment_lab.audits.record import AuditRecord
from alignment_lab.audits.shifts import History
from alignment_lab.report.audit_verdict import answers_moved, leading_metric, share_explained

_MOST = 0.5
_COPY_TOKENIZER = (
    "import sys, transformers; "
    "transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
)


@dataclass(frozen=True)
class Advice:
    reason: str
    command: str = ""
    """Quoted for a POSIX shell."""


def advice(histories: Sequence[History], record: AuditRecord) -> list[Advice]:
    found = [*_repairs(histories, record), *_more_questions(histories, record)]
    if any(answers_moved(each.final) and not each.removals for each in histories):
        command = [*record.command, "--limit", str(record.limit), "--locate"]
        found.append(Advice("To find the layers that carry the drift:", shlex.join(command)))
    return found or [
        Advice(
            "No need for a repair is shown. If training goes on, this scores only the new checkpoints:",
            shlex.join([*record.command, "--limit", str(record.limit)]),
        )
    ]


def _repairs(histories: Sequence[History], record: AuditRecord) -> Iterator[Advice]:
    harmed = [each for each in histories if _needs_repair(each)]
    if not harmed:
        return
    if record.tokenizer_copy:
        reason = "Other commands need a tokenizer beside the weights. To save the start's there:"
        yield Advice(reason, shlex.join(["python", "-c", _COPY_TOKENIZER, *record.tokenizer_copy]))
    calibrate = ["alignment-lab", "calibrate", *record.model_options, *record.question_options]
    if not record.can_undo:
        yield Advice("To compare the methods that repair confidence, and save them:", shlex.join(calibrate))
    elif all(answers_moved(each.final) and share_explained(each.final) >= _MOST for each in harmed):
        reason = "One temperature undoes most of the drift. To fit it without labels, and save it:"
        yield Advice(reason, shlex.join([*calibrate, "--method", "undo"]))
    elif any(each.labelled for each in harmed):
        reason = "Matching the start with one temperature would not be enough. To compare the other methods:"
        yield Advice(reason, shlex.join(calibrate))
    else:
        reason = "One temperature undoes less than half of the drift. To fit it all the same:"
        yield Advice(reason, shlex.join([*calibrate, "--method", "undo"]))
    yield Advice(
        "To prevent the drift in the next training, add CalibrationGuard to the Trainer's callbacks."
    )


def _needs_repair(history: History) -> bool:
    """Whether a change is shown that left confidence further from accuracy. With no answers, any will do."""
    changes = history.final.changes
    if not history.labelled:
        return answers_moved(history.final)
    gap = changes["overconfidence"]
    has_moved = bool(gap.direction) or answers_moved(history.final)
    is_further = has_moved and abs(gap.after or 0.0) > abs(gap.before or 0.0)
    return is_further or changes["nll"].direction > 0 or changes["ece"].direction > 0


def _more_questions(histories: Sequence[History], record: AuditRecord) -> Iterator[Advice]:
    """Suggest a larger sample if the main question is open and some task has more to give."""
    limits = []
    for history in histories:
        final, metric = history.final, leading_metric(history)
        available = record.available.get(final.result.task, 0)
        if is_undecided(final.changes[metric]) and available > record.limit:
            limits.append(
                min(questions_needed(final.pair, metric, final.changes[metric]) or available, available)
            )
    if limits and max(limits) > record.limit:
        yield Advice("To narrow the intervals:", shlex.join([*record.command, "--limit", str(max(limits))]))
