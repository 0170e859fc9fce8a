"""Reading the tasks that a command names, and choosing their questions, before any model loads."""

from collections.abc import Mapping, Sequence
from functools import cache

from alignment_lab.data_gen import word_picking
from alignment_lab.errors import LabError
from alignment_lab.questions.protocol import Assignment, Setting, assign
from alignment_lab.questions.question import Task
from alignment_lab.questions.tasks import load_task
from alignment_lab.recipe import DataSettings, EvalSettings


def load_assignments(
    evaluation: EvalSettings,
    settings: Sequence[Setting],
    generator: DataSettings,
    columns: Mapping[str, str] | None = None,
    answer_base: int | None = None,
) -> list[Assignment]:
    """Every task in every setting."""

    @cache
    def synthetic() -> Task:
        return word_picking.word_picking_task(generator, evaluation.seed)

    tasks: dict[str, Task] = {}
    for entry in evaluation.tasks:
        if entry == word_picking.TASK_NAME:
            task = synthetic()
        else:
            task = load_task(entry, evaluation.data_for(entry), columns=columns, answer_base=answer_base)
        if task.name in tasks:
            raise LabError(f"{entry}: another task is also called '{task.name}'. Rename one of the files.")
        tasks[task.name] = task
    return [
        assignment
        for task in tasks.values()
        for assignment in assign(task, settings, evaluation.limit, evaluation.seed, synthetic)
    ]
