"""Reading the tasks that were asked for and choosing their questions, before any model loads."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from alignment_lab.config.keywords import eval_config
from alignment_lab.config.prompt import PromptConfig
from alignment_lab.config.recipe import EvalConfig
from alignment_lab.config.schema import validate
from alignment_lab.config.training import WORD_PICKING, DataConfig
from alignment_lab.config.wording import ENGLISH, Wording
from alignment_lab.data_gen.word_picking import word_picking_task
from alignment_lab.errors import LabError
from alignment_lab.progress import say
from alignment_lab.questions import memory
from alignment_lab.questions.eval_sets import Checks, EvalSet, make_eval_sets
from alignment_lab.questions.overlap import decontaminate
from alignment_lab.questions.question import Task
from alignment_lab.questions.sampling import of_subjects
from alignment_lab.questions.tasks import (
    QuestionSource,
    is_in_memory,
    is_shipped,
    is_yaml,
    load_task,
    read_questions,
)
from alignment_lab.runs.fingerprint import Fingerprint


@dataclass(frozen=True, eq=False)
class TaskLoader:
    config: EvalConfig
    word_picking: DataConfig = field(default_factory=DataConfig)
    """How the task `word_picking` is generated."""
    wording: Wording = ENGLISH
    in_memory: "QuestionSource | None" = None
    """Questions that the caller passed as a table. The config then names this one task."""
    labelled: bool | None = True
    """None if a file of questions may have no answers."""

    @classmethod
    def of(cls, task: Any, keywords: Mapping[str, Any], command: str) -> Self:
        """Check a command's `task`, and those of its keywords that choose questions and prompts."""
        table = task if is_in_memory(task) else None
        config = eval_config(task if table is None else memory.NAME, keywords, command)
        wording = Wording.read(Path(keywords["prompt"]) if keywords.get("prompt") else None)
        word_picking = validate(DataConfig, keywords.get("word_picking") or {}, f"{command}: word_picking")
        return cls(config, word_picking, wording, table)

    @property
    def uses_chat(self) -> bool:
        return "chat" in (self.config.styles or ())

    def unlabelled(self, source: "QuestionSource | None") -> Task | None:
        """Read questions that need no answers, with the same columns and encoding as the tasks."""
        if source is None:
            return None
        config = self.config
        questions = read_questions(source, columns=config.columns, encoding=config.encoding, labelled=False)
        return Task(Path(source).name if isinstance(source, str | Path) else "unlabelled", tuple(questions))

    def tasks(self, trained: Collection[str] = ()) -> list[Task]:
        """The tasks, without the questions whose hashes are in `trained`."""
        return [decontaminate(task, trained) for task in self._whole_tasks]

    def eval_sets(self, tasks: Sequence[Task], prompts: Sequence[PromptConfig]) -> list[EvalSet]:
        """Every task with every prompt, and with the checks that the config asks for."""
        checks = Checks(self.config.rotate, self.config.generate)
        limit, seed = self.config.limit, self.config.seed
        return [
            replace(eval_set, checks=checks)
            for task in tasks
            for eval_set in make_eval_sets(task, prompts, limit, seed, lambda: self._word_picking)
        ]

    def fingerprint(self, eval_sets: Sequence[EvalSet]) -> Fingerprint:
        """For each task, all that decides which questions and demonstrations its results are on."""
        options = self.config.model_dump(include={"limit", "checkpoint_limit", "seed"})
        fingerprint = Fingerprint()
        for eval_set in eval_sets:
            fingerprint |= Fingerprint(options | eval_set.digests).of(eval_set.task.name)
        return fingerprint

    @cached_property
    def _whole_tasks(self) -> list[Task]:
        self._note_unused_options()
        tasks: dict[str, Task] = {}
        for entry in self.config.tasks:
            task = replace(self._load(entry), wording=self.wording)
            if task.name in tasks:
                raise LabError(
                    f"{entry}: another task is also called '{task.name}'. Rename one of the files."
                )
            tasks[task.name] = of_subjects(task, self.config.subjects.get(task.name, []))
        return list(tasks.values())

    @cached_property
    def _word_picking(self) -> Task:
        return word_picking_task(self.word_picking, self.config.seed)

    def _note_unused_options(self) -> None:
        """Say which options have no effect on these tasks. A script may well give the same ones to all."""
        config, files = self.config, [entry for entry in self.config.tasks if entry != WORD_PICKING]
        if config.data and not any(is_shipped(entry) or is_yaml(Path(entry)) for entry in files):
            say("--data is for the files of a shipped task or a task YAML, and is not used.")
        if not files and (config.columns or config.encoding or config.answer_base is not None):
            say("--column, --answer-base and --encoding describe your own files, and are not used.")
        if not any(config.base_shots + config.final_shots) and (
            config.draws > 1 or config.demonstrations != ["own"]
        ):
            say("Without --shots there are no demonstrations, so --draws and --demonstrations are not used.")

    def _load(self, entry: str) -> Task:
        if entry == WORD_PICKING:
            return self._word_picking
        config, source = self.config, entry if self.in_memory is None else self.in_memory
        return load_task(
            source,
            config.data_for(entry),
            columns=config.columns,
            answer_base=config.answer_base,
            labelled=self.labelled,
            encoding=config.encoding,
        )
