"""`alignment-lab audit`: did a fine-tune break calibration, at which step, and in which layers?"""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from alignment_lab import distributed
from alignment_lab.audits.config import TASK, AuditConfig
from alignment_lab.audits.fine_tune import FineTune, find_fine_tune
from alignment_lab.audits.folders import holds_tokenizer
from alignment_lab.audits.record import AuditRecord
from alignment_lab.audits.start import Start, find_start
from alignment_lab.config.keywords import OneOrMore, PathLike, command_line, config_of, model_config
from alignment_lab.config.prompt import Format, Style
from alignment_lab.config.recipe import Demonstrations, Device, Precision, WandbConfig
from alignment_lab.errors import LabError
from alignment_lab.eval.samples import samples_destination, write_samples
from alignment_lab.eval.task_loader import TaskLoader
from alignment_lab.hashing import digest
from alignment_lab.questions.question import Task
from alignment_lab.questions.tasks import QuestionSource
from alignment_lab.runs.model_ref import slug
from alignment_lab.runs.run import DEFAULT_ROOT, Run
from alignment_lab.runs.training_record import trained_hashes

if TYPE_CHECKING:
    from alignment_lab.audits.scoring import Auditor
    from alignment_lab.report.audit_results import Audit

_LOADING = ("device", "precision", "max_length", "token_budget", "trust_remote_code")
_PROMPTING = ("shots", "format", "style", "prompt", "demonstrations", "seed", "columns", "encoding")
_OF_LABELLED_TASKS = ("task", "data", "subjects", "limit", "answer_base")


def audit(
    path: PathLike,
    task: "OneOrMore[PathLike] | QuestionSource | None" = None,
    *,
    base: PathLike | None = None,
    base_revision: str | None = None,
    locate: bool = False,
    locate_limit: int | None = None,
    fail_above: float | None = None,
    shots: OneOrMore[int] = 0,
    format: OneOrMore[Format] = "paren",
    style: OneOrMore[Style] = "plain",
    prompt: PathLike | None = None,
    demonstrations: OneOrMore[Demonstrations] = "own",
    draws: int = 1,
    rotate: bool = False,
    generate: bool = False,
    subjects: OneOrMore[str] | None = None,
    limit: int | None = None,
    checkpoint_limit: int | None = None,
    seed: int = 0,
    data: PathLike | Mapping[str, PathLike] | None = None,
    columns: Mapping[str, str] | None = None,
    answer_base: Literal[0, 1] | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    max_length: int | None = None,
    token_budget: int | None = None,
    trust_remote_code: bool = False,
    out: PathLike | None = None,
    samples: PathLike | None = None,
) -> "Audit":
    """Compare each checkpoint of a fine-tune with the model that it started from, on the same prompts.

    `path` is a Trainer's output folder, one checkpoint, an adapter or a tuned model. `base` is the starting
    model, which an adapter names itself. `task` is as in `evaluate`, and a file needs no answers. By default
    it is 1,000 questions of MMLU. Without `out`, each `path` has a folder of its own in runs/, so a second
    call scores only new checkpoints. docs/audit.md describes the other keywords.
    """
    keywords = locals().copy()
    config = _config(keywords)
    loader = _loader(keywords, config)
    fine_tune = _find(keywords)
    start = find_start(fine_tune, base, base_revision or (None if fine_tune.on_hub else revision))
    tasks = loader.tasks({*trained_hashes(fine_tune.final.folder), *trained_hashes(start.adapter)})
    _require_answers_where_needed(tasks, loader, config)
    eval_sets = loader.eval_sets(tasks, loader.config.prompts())
    destination = samples_destination(samples) if samples else None
    run = Run(out or _default_folder(path, fine_tune), "audit")

    # Imported only now, so that a mistake in the folder or the questions is reported at once.
    from alignment_lab.audits import locating
    from alignment_lab.audits.models import AuditedModels
    from alignment_lab.audits.scoring import Auditor
    from alignment_lab.audits.shifts import histories
    from alignment_lab.report.audit_results import publish_audit
    from alignment_lab.tracking.tracker import Tracker

    tracker = Tracker(WandbConfig(), run)
    of_start = model_config(start.model, keywords | {"revision": start.revision}, "audit")
    models = AuditedModels(fine_tune, start, of_start, run, loader.uses_chat)
    auditor, tuned = Auditor(run, fine_tune, models, eval_sets, loader.config), models.ref(None)
    fingerprint = auditor.fingerprint(loader.uses_chat) | loader.fingerprint(eval_sets)

    def report() -> "Audit":
        if destination:
            write_samples(auditor.final_evaluations(), destination)
        with run.locked():
            published = publish_audit(results, run)
            tracker.replay(tuned, auditor.stored_config)
            tracker.replay_summary()
        return published

    with run.locked(tuned):
        run.begin(shlex.join(_command(keywords)), fingerprint)
        distributed.on_main(lambda: _record(keywords, config, start, tasks, auditor).save(run))
        try:
            results = auditor.score_checkpoints()
            if config.locate:
                results += locating.locate(auditor, histories(results), config.locate_limit)
        finally:
            models.release()
        return distributed.on_main(report)


def _config(keywords: Mapping[str, Any]) -> AuditConfig:
    if not isinstance(keywords["path"], str | Path) or not isinstance(keywords["base"], str | Path | None):
        raise LabError("audit: path and base are folders or hub names. Save a model in memory first.")
    if keywords["locate_limit"] is not None and not keywords["locate"]:
        raise LabError("--locate-limit is the number of questions for --locate, which is missing. Add it.")
    return config_of(AuditConfig, keywords, "audit")


def _loader(keywords: Mapping[str, Any], config: AuditConfig) -> TaskLoader:
    earlier = (
        config.checkpoint_limit if keywords["checkpoint_limit"] is None else keywords["checkpoint_limit"]
    )
    task = TASK if keywords["task"] is None else keywords["task"]
    loader = TaskLoader.of(task, {**keywords, "limit": config.limit, "checkpoint_limit": earlier}, "audit")
    return replace(loader, labelled=None)


def _find(keywords: Mapping[str, Any]) -> FineTune:
    """Only the main process looks, since a running Trainer may change the folder at any moment."""
    distributed.join(model_config(keywords["path"], keywords, "audit").device)
    fine_tune = distributed.on_main(lambda: find_fine_tune(keywords["path"], keywords["revision"]))
    if keywords["revision"] and keywords["base_revision"] and not fine_tune.on_hub:
        raise LabError(f"{keywords['path']} is a folder, and has no revision. Give only --base-revision.")
    return fine_tune


def _require_answers_where_needed(tasks: Sequence[Task], loader: TaskLoader, config: AuditConfig) -> None:
    for task in (each for each in tasks if not each.labelled):
        remedy = "If it has them under another name, give --column answer=NAME."
        if config.fail_above is not None:
            raise LabError(f"--fail-above judges overconfidence, and {task.name} has no answers. {remedy}")
        if any(prompt.shots and prompt.demonstrations == "own" for prompt in loader.config.prompts()):
            raise LabError(
                f"{task.name} has no answers, so it cannot supply demonstrations. Leave out --shots, or add "
                f"--demonstrations word_picking. {remedy}"
            )


def _default_folder(path: PathLike, fine_tune: FineTune) -> Path:
    """The same for every audit of one path. It lies outside the Trainer's folder, which may be uploaded."""
    source = str(path) if fine_tune.on_hub else str(Path(path).expanduser().resolve())
    return DEFAULT_ROOT / f"audit-{slug(fine_tune.name)}-{digest(source)[:6]}"


def _record(
    keywords: Mapping[str, Any], config: AuditConfig, start: Start, tasks: Sequence[Task], auditor: "Auditor"
) -> AuditRecord:
    """Gather what the report needs, with the options from which it builds the commands to run next."""
    fine_tune, models = auditor.fine_tune, auditor.models
    final = fine_tune.final
    once = dict.fromkeys(("limit", "locate", "locate_limit"))
    out = ["--out", str(keywords["out"])] if keywords["out"] else []
    return AuditRecord(
        loss=fine_tune.logged("loss"),
        eval_loss=fine_tune.logged("eval_loss"),
        notes=[*fine_tune.notes, *start.notes, *models.notes, *_notes(tasks, auditor.removed_steps())],
        limit=config.limit,
        fail_above=config.fail_above,
        command=[*_command({**keywords, **once}), *out],
        model_options=[*_model_options(fine_tune, start), *_options(keywords, _LOADING)],
        question_options=_question_options(keywords, config, tasks),
        can_undo=models.same_chat_tokens and not start.adapter,
        tokenizer_copy=None
        if final.is_adapter or holds_tokenizer(final.folder)
        else (start.model, str(final.folder)),
        available={task.name: len(task.questions) for task in tasks},
    )


def _notes(tasks: Sequence[Task], removed_steps: Sequence[int]) -> Iterator[str]:
    if removed_steps:
        steps = ", ".join(map(str, removed_steps))
        yield f"The results of these steps are from an earlier audit, as their checkpoints are gone: {steps}."
    for task in (each for each in tasks if not each.labelled):
        yield f"{task.name} has no answers. If it should, name their column with --column answer=NAME."


def _model_options(fine_tune: FineTune, start: Start) -> list[str]:
    """Name the final checkpoint and its base as `calibrate` takes them."""
    revision = ["--base-revision", start.revision] if start.revision else []
    return ["--model", str(fine_tune.final.folder), "--base", start.model, *revision]


def _question_options(keywords: Mapping[str, Any], config: AuditConfig, tasks: Sequence[Task]) -> list[str]:
    """`calibrate` measures its fit on a task with answers. It can take the fit itself from any questions."""
    given = TASK if keywords["task"] is None else keywords["task"]
    sources = given if isinstance(given, list | tuple) and len(given) == len(tasks) else [given]
    labelled = [source for source, task in zip(sources, tasks, strict=True) if task.labelled]
    if labelled:
        chosen = {**keywords, "task": labelled, "limit": config.limit}
        return _options(chosen, (*_OF_LABELLED_TASKS, *_PROMPTING))
    _, source = _options({**keywords, "task": sources[:1]}, ["task"])
    return ["--task", "general_knowledge", "--unlabelled", source, *_options(keywords, _PROMPTING)]


def _command(keywords: Mapping[str, Any]) -> list[str]:
    options = _options(keywords, [name for name in keywords if name != "path"])
    return ["alignment-lab", "audit", str(keywords["path"]), *options]


def _options(keywords: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """Write some of the keywords as they would be typed."""
    chosen = {name: value if name in names else None for name, value in keywords.items()}
    return shlex.split(command_line("audit", audit, chosen))[2:]
