"""Which prompts each of the two models must answer, to calibrate one task with one kind of prompt."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from alignment_lab.calibration.calibrator import WHOLE_TASK
from alignment_lab.calibration.config import CalibrationConfig
from alignment_lab.calibration.methods import METHODS
from alignment_lab.calibration.orders import IN_ORDERS, asked_in_orders, orders, prefixes
from alignment_lab.config.prompt import PromptConfig
from alignment_lab.errors import LabError
from alignment_lab.eval.task_loader import TaskLoader
from alignment_lab.progress import say
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.overlap import without, without_hashes
from alignment_lab.questions.question import Question, Task
from alignment_lab.questions.sampling import demonstrations, hold_out, pooled

Examples = Mapping[str, tuple[Question, ...]]
"""By subject, or under `WHOLE_TASK`."""


@dataclass(frozen=True)
class Case:
    scored: EvalSet
    """For the aligned model: the questions that are reported."""
    base_scored: EvalSet | None
    topic: str
    shown: Examples
    """The demonstrations of `scored`, and under `WHOLE_TASK` those for any other subject."""
    examples: list[Examples]
    """For each draw, as are the lists below. A list is empty if no method needs it."""
    labelled: list[EvalSet] = field(default_factory=list)
    matched: list[EvalSet] = field(default_factory=list)
    """The prompts on which the aligned model is matched to the base, which answers `base_matched`."""
    base_matched: list[EvalSet] = field(default_factory=list)

    @property
    def of_aligned(self) -> list[EvalSet]:
        return [self.scored, *self.labelled, *self.matched]

    @property
    def of_base(self) -> list[EvalSet]:
        return [self.base_scored, *self.base_matched] if self.base_scored else []


@dataclass(frozen=True)
class CasePlanner:
    loader: TaskLoader
    config: CalibrationConfig
    methods: Sequence[str]
    trained: Collection[str]
    """Hashes of the questions that the aligned model was trained on."""
    unlabelled: Task | None = None

    def cases(self) -> list[Case]:
        config, cases = self.config, []
        if self.unlabelled and not self._needs("base"):
            raise LabError("Only base-kl and daca use --unlabelled. Choose one of them, and give --base.")
        if config.base_shots is not None and not self._needs("base"):
            raise LabError("Only base-kl and daca use --base-shots. Choose one of them, and give --base.")
        if (config.base_shots or 0) > config.examples:
            raise LabError(
                "The base model's shots are among the examples. Lower --base-shots or raise --examples."
            )
        prompts = self.loader.config.prompts()
        for task in self.loader.tasks(self.trained):
            # A task with no demonstrations of its own gives up at most half its questions for further draws.
            draws = max(1, min(config.draws, len(task.questions) // (2 * config.examples)))
            whole = hold_out(
                task, max(draws * config.examples, *(each.shots for each in prompts)), self._seed
            )
            examples, unlabelled = self._draw_examples(whole), self._unlabelled_for(whole)
            cases += [self._case(whole, prompt, examples, unlabelled) for prompt in prompts]
        return cases

    @property
    def _seed(self) -> int:
        return self.loader.config.seed

    def _needs(self, what: str) -> bool:
        return any(METHODS[name].needs == what for name in self.methods)

    def _draw_examples(self, task: Task) -> list[Examples]:
        """No example is a question of the task. A draw that would repeat an earlier one is left out."""
        config = self.config
        lacking = {q.subject for q in task.questions} - ({q.subject for q in task.demonstrations} - {""})
        if config.per_subject and lacking:
            raise LabError(
                f"{task.name} has no demonstrations of the subject '{min(lacking)}', so it cannot be fitted "
                "per subject. Add some, or leave out --per-subject."
            )
        source = task if config.per_subject else pooled(task)
        source = replace(source, demonstrations=tuple(without(source.demonstrations, task.questions)))
        distinct: dict[tuple[frozenset[Question], ...], Examples] = {}
        for draw in range(config.draws):
            drawn = demonstrations(source, config.examples, draw, self._seed)
            distinct.setdefault(tuple(map(frozenset, drawn.values())), drawn)
        if len(distinct) < config.draws:
            say(f"{task.name} has examples for {len(distinct)} of the {config.draws} draws.")
        return list(distinct.values())

    def _unlabelled_for(self, task: Task) -> Sequence[Question]:
        """Add the task's instruction to the unlabelled questions, and drop scored and trained ones."""
        if self.unlabelled is None:
            return ()
        name, given = self.unlabelled.name, self.unlabelled.questions
        asked = [question.with_instruction(task.instruction) for question in given]
        kept = without_hashes(without(asked, [*task.questions, *task.demonstrations]), self.trained)
        if not kept:
            raise LabError(f"{name}: every question is in {task.name} or trained on. Give other questions.")
        if len(kept) < len(given):
            say(f"{name}: left out {len(given) - len(kept):,} that are in {task.name} or trained on.")
        lacking = {q.subject for q in task.questions} - {q.subject for q in kept}
        if self.config.per_subject and lacking:
            raise LabError(
                f"{name} has no question of the subject '{min(lacking)}'. "
                "Add some, or leave out --per-subject."
            )
        return kept

    def _case(
        self, task: Task, prompt: PromptConfig, examples: list[Examples], unlabelled: Sequence[Question]
    ) -> Case:
        """The pre-trained model always gets the plain style, as it has no chat template."""
        config, as_one, uses_base = self.config, pooled(task), self._needs("base")
        base_prompt = PromptConfig(
            config.examples if config.base_shots is None else config.base_shots, prompt.format
        )
        scored, *base_scored = self.loader.eval_sets([task], [prompt, base_prompt] if uses_base else [prompt])
        sets = set(scored.shown.values())
        for_others = (
            sets.pop() if len(sets) == 1 else demonstrations(as_one, prompt.shots, 0, self._seed)[WHOLE_TASK]
        )
        shown = {**scored.shown, WHOLE_TASK: for_others}
        case = Case(scored, base_scored[0] if uses_base else None, as_one.topic, shown, examples)

        all_orders = orders(config.examples, config.orders, self._seed)
        for draw, drawn in enumerate(examples):
            ordered = PromptConfig(config.examples - 1, prompt.format, prompt.style, IN_ORDERS, draw)
            if self._needs("labels") or (uses_base and not unlabelled):
                case.labelled.append(asked_in_orders(as_one, drawn, prefixes(all_orders), ordered))
            if uses_base and unlabelled:
                own = Task(
                    f"{task.name}-unlabelled", tuple(unlabelled), topic=as_one.topic, wording=task.wording
                )
                taught = replace(
                    base_prompt, demonstrations="examples", draw=draw if base_prompt.shots else 0
                )
                case.matched.append(EvalSet(own, prompt, _by_subject(unlabelled, shown)))
                case.base_matched.append(EvalSet(own, taught, _by_subject(unlabelled, drawn)))
            elif uses_base:
                # The whole orders are among the prefixes, so the aligned model need not be asked again.
                case.matched.append(case.labelled[-1])
                case.base_matched.append(
                    asked_in_orders(as_one, drawn, all_orders, replace(ordered, style="plain"))
                )
        return case


def _by_subject(questions: Sequence[Question], shown: Examples) -> Examples:
    for_others = shown.get(WHOLE_TASK) or next(iter(shown.values()))
    return {question.subject: shown.get(question.subject, for_others) for question in questions}
