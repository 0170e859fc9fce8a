"""Reading the tasks that were asked for, and choosing their questions, before any model loads."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.config.recipe import DataConfig, EvalConfig
from alignment_lab.data_gen.word_picking import TASK_NAME, word_picking_task
from alignment_lab.errors import LabError
from alignment_lab.hashing import digest
from alignment_lab.questions.eval_sets import EvalSet, assign
from alignment_lab.questions.overlap import decontaminate
from alignment_lab.questions.question import Task
from alignment_lab.questions.sampling import of_subjects
from alignment_lab.questions.tasks import load_task


def load_tasks(
    evaluation: EvalConfig,
    generator: DataConfig,
    columns: Mapping[str, str] | None = None,
    answer_base: int | None = None,
    trained: Collection[str] = (),
    encoding: str | None = None,
) -> list[Task]:
    """`trained` holds the marks of questions that a model was trained on, which are left out."""
    tasks: dict[str, Task] = {}
    for entry in evaluation.tasks:
        if entry == TASK_NAME:
            task = word_picking_task(generator, evaluation.seed)
        else:
            task = load_task(
                entry, evaluation.data_for(entry), columns=columns, answer_base=answer_base, encoding=encoding
            )
        if task.name in tasks:
            raise LabError(f"{entry}: another task is also called '{task.name}'. Rename one of the files.")
        tasks[task.name] = decontaminate(of_subjects(task, evaluation.subjects.get(task.name, [])), trained)
    return list(tasks.values())


def assign_all(
    tasks: Sequence[Task], settings: Sequence[PromptConfig], evaluation: EvalConfig, generator: DataConfig
) -> list[EvalSet]:
    """Every task in every setting."""
    lender = cache(lambda: word_picking_task(generator, evaluation.seed))
    return [
        each for task in tasks for each in assign(task, settings, evaluation.limit, evaluation.seed, lender)
    ]


def questions_basis(assignments: Sequence[EvalSet], evaluation: EvalConfig) -> dict[str, Any]:
    """For each task, what decides which questions its figures are on."""
    basis: dict[str, Any] = {}
    for task in {each.task.name: each.task for each in assignments}.values():
        keys = evaluation.model_dump(include={"limit", "checkpoint_limit", "seed"})
        keys["questions"] = digest([[q.id, q.text, q.options, q.answer] for q in task.questions])
        basis |= {f"{key} of {task.name}": value for key, value in keys.items()}
    return basis
