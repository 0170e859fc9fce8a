"""A task's questions with the demonstrations that each will see, ready to be put to any model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.hashing import digest
from alignment_lab.questions.question import Question, Task
from alignment_lab.questions.sampling import demonstrations, hold_out, sample


@dataclass(frozen=True)
class Checks:
    """What to do besides scoring the letters, to find out whether the scores are an artefact."""

    rotate: bool = False
    generate: bool = False


@dataclass(frozen=True, eq=False)
class EvalSet:
    """The questions to score with one kind of prompt."""

    task: Task
    prompt: PromptConfig
    shown: Mapping[str, tuple[Question, ...]]
    """The demonstrations, by the subject or the id of the question that they precede."""
    shown_by: Literal["subject", "id"] = "subject"
    checks: Checks = Checks()

    def shown_before(self, question: Question) -> tuple[Question, ...]:
        return self.shown[getattr(question, self.shown_by)]

    @cached_property
    def digests(self) -> dict[str, str]:
        """Digests of the task's content, each under the name by which a message would call it."""
        task = self.task
        found = {
            "questions": _digest_of(task.questions),
            "subjects or topic": digest([question.subject for question in task.questions], task.topic),
            "prompt wording": digest(task.wording.model_dump()),
        }
        if task.demonstrations:
            name = "demonstrations" if self.prompt.demonstrations == "own" else "borrowed demonstrations"
            subjects = [question.subject for question in task.demonstrations]
            found[name] = digest(_digest_of(task.demonstrations), subjects, task.ordered)
        return found


def make_eval_sets(
    task: Task,
    prompts: Sequence[PromptConfig],
    limit: int | None,
    seed: int,
    few_shot_source: Callable[[], Task],
) -> list[EvalSet]:
    """Make one for each prompt. All get the same questions, and `limit` has no effect on the demonstrations.

    `few_shot_source` makes the task that demonstrations are borrowed from, where a prompt asks for that.
    """
    needed = max(
        (each.shots * (each.draw + 1) for each in prompts if each.demonstrations == "own"), default=0
    )
    whole = hold_out(task, needed, seed)
    scored = sample(whole, limit, seed)
    eval_sets = []
    for prompt in prompts:
        source = whole
        if prompt.demonstrations != "own":
            source = replace(whole, demonstrations=few_shot_source().demonstrations, ordered=False)
        shown = demonstrations(source, prompt.shots, prompt.draw, seed)
        eval_sets.append(EvalSet(replace(scored, demonstrations=source.demonstrations), prompt, shown))
    return eval_sets


def _digest_of(questions: Iterable[Question]) -> str:
    return digest([[question.id, question.text, question.options, question.answer] for question in questions])
