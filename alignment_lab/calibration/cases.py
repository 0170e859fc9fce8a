"""Which prompts each of the two models must answer, to calibrate one task with one kind of prompt."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from alignment_lab.calibration.calibrator import WHOLE_TASK
from alignment_lab.calibration.config import CalibrationConfig
from alignment_lab.calibration.labelled import usable
from alignment_lab.calibration.methods import METHODS
from alignment_lab.calibration.orders import IN_ORDERS, asked_in_orders, orders, prefixes
from alignment_lab.config.prompt import PromptConfig
from alignment_lab.errors import LabError
from alignment_lab.eval.task_loader import TaskLoader
from alignment_lab.progress import say
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.overlap import without, without_hashes
from alignment_lab.questions.question import Question, Task
from alignment_lab.questions.sampling import demonstrations, hold_out, pooled, sample, stratified_order

Examples = Mapping[str, tuple[Question, ...]]
"""By subject, or under `WHOLE_TASK`."""


@dataclass(frozen=True)
class Case:
    scored: EvalSet
    """For the aligned model: the questions that are reported."""
    topic: str
    shown: Examples
    """The demonstrations of `scored`, and under `WHOLE_TASK` those for any other subject."""
    base_scored: EvalSet | None = None
    examples: list[Examples] = field(default_factory=list)
    """For each draw, as are the lists below. --labelled has one fit and no examples."""
    labelled: list[EvalSet] = field(default_factory=list)
    matched: list[EvalSet] = field(default_factory=list)
    """The prompts on which the aligned model is matched to the base, which answers `base_matched`."""
    base_matched: list[EvalSet] = field(default_factory=list)
    shared: EvalSet | None = None
    """For `undo`: the prompts that both models answer."""

    @property
    def of_aligned(self) -> list[EvalSet]:
        return [self.scored, *self.labelled, *self.matched, *([self.shared] if self.shared else [])]

    @property
    def of_base(self) -> list[EvalSet]:
        """What the base model is asked in its own way."""
        return [self.base_scored, *self.base_matched] if self.base_scored else []

    def as_in_use(self, kind: str, questions: Sequence[Question]) -> EvalSet:
        """Prompt other questions exactly as `predict` would."""
        scored = self.scored.task
        task = Task(f"{scored.name}-{kind}", tuple(questions), topic=self.topic, wording=scored.wording)
        return EvalSet(task, self.scored.prompt, _by_subject(questions, self.shown))


@dataclass(frozen=True)
class CasePlanner:
    loader: TaskLoader
    config: CalibrationConfig
    methods: Sequence[str]
    trained: Collection[str]
    """Hashes of the questions that the aligned model was trained on."""
    unlabelled: Task | None = None
    labelled: Sequence[Task] = ()
    """For each of the loader's tasks, if --labelled is given."""

    def cases(self) -> list[Case]:
        self._check_options()
        tasks = self.loader.tasks(self.trained)
        if self.labelled:
            return [
                case for pair in zip(tasks, self.labelled, strict=True) for case in self._with_labels(*pair)
            ]
        plan = self._with_examples if self.config.draws_examples else self._without_labels
        return [case for task in tasks for case in plan(task)]

    @property
    def _seed(self) -> int:
        return self.loader.config.seed

    def _needs(self, what: str) -> bool:
        return any(METHODS[name].needs == what for name in self.methods)

    @property
    def _base_shots(self) -> int:
        return self.config.examples if self.config.base_shots is None else self.config.base_shots

    def _check_options(self) -> None:
        if self.unlabelled and not (self._needs("base") or self._needs("start")):
            raise LabError(
                "Only base-kl, daca and undo use --unlabelled. Choose one of them, and give --base."
            )
        if self.config.base_shots is not None and not self._needs("base"):
            raise LabError("Only base-kl and daca use --base-shots. Choose one of them, and give --base.")
        if self._base_shots > self.config.examples and not self.labelled:
            raise LabError(
                "The base model's shots are among the examples. Lower --base-shots or raise --examples."
            )

    def _with_examples(self, task: Task) -> list[Case]:
        """Plan the paper's protocol."""
        config, prompts = self.config, self.loader.config.prompts()
        # A task with no demonstrations of its own gives up at most half its questions for further draws.
        draws = max(1, min(config.draws, len(task.questions) // (2 * config.examples)))
        whole = hold_out(task, max(draws * config.examples, *(each.shots for each in prompts)), self._seed)
        examples, unlabelled = self._draw_examples(whole), self._unlabelled_for(whole)
        return [self._in_orders(whole, prompt, examples, unlabelled) for prompt in prompts]

    def _without_labels(self, task: Task) -> list[Case]:
        """Plan `undo` by itself."""
        whole = self._as_in_eval(task)
        unlabelled = self._unlabelled_for(whole)
        cases = [self._scored_only(whole, prompt) for prompt in self.loader.config.prompts()]
        return [
            replace(case, shared=case.as_in_use("unlabelled", unlabelled) if unlabelled else case.scored)
            for case in cases
        ]

    def _with_labels(self, task: Task, labelled: Task) -> list[Case]:
        """Plan one fit on all the labelled questions, for each prompt."""
        whole = self._as_in_eval(task)
        cases = [self._scored_only(whole, prompt) for prompt in self.loader.config.prompts()]
        shown = [question for case in cases for each in case.shown.values() for question in each]
        subjects = self.loader.config.subjects.get(task.name, ())
        questions: Sequence[Question] = usable(labelled, task, shown, self.trained, subjects).questions
        taught = self._shown_to_base(whole, questions) if self._needs("base") else ()
        questions = self._of_fitted_subjects(without(questions, taught), whole, labelled.name)
        unlabelled = self._unlabelled_for(whole, [*taught, *(questions if self.config.decides else ())])
        return [self._labelled_case(case, questions, unlabelled, taught) for case in cases]

    def _labelled_case(
        self,
        case: Case,
        labelled: Sequence[Question],
        unlabelled: Sequence[Question],
        taught: tuple[Question, ...],
    ) -> Case:
        case = replace(case, labelled=[case.as_in_use("labelled", labelled)])
        matched = case.as_in_use("unlabelled", unlabelled) if unlabelled else case.labelled[0]
        if self._needs("base"):
            prompt = PromptConfig(len(taught), case.scored.prompt.format, demonstrations="examples")
            base_scored, base_matched = (
                EvalSet(task, prompt, _by_subject(task.questions, {WHOLE_TASK: taught}))
                for task in (case.scored.task, matched.task)
            )
            case = replace(case, base_scored=base_scored, matched=[matched], base_matched=[base_matched])
        return replace(case, shared=matched) if self._needs("start") else case

    def _as_in_eval(self, task: Task) -> Task:
        """Hold out only the demonstrations that `eval` would."""
        shots = [each.shots for each in self.loader.config.prompts() if each.demonstrations == "own"]
        return hold_out(task, max(shots, default=0), self._seed)

    def _shown_to_base(self, task: Task, labelled: Sequence[Question]) -> tuple[Question, ...]:
        """Choose the base model's demonstrations: the task's if it has enough, or else labelled ones."""
        source = pooled(task)
        if len(without(source.demonstrations, task.questions)) < self._base_shots:
            if len(labelled) <= self._base_shots:
                raise LabError(
                    f"base-kl and daca show the base model {self._base_shots} labelled questions, which "
                    "leaves none to fit on. Give --labelled more, or lower --base-shots."
                )
            say(f"{self._base_shots} labelled questions are the base model's demonstrations.")
            chosen = stratified_order(labelled, self._seed)[: self._base_shots]
            source = replace(source, demonstrations=tuple(chosen), ordered=False)
        return demonstrations(source, self._base_shots, 0, self._seed)[WHOLE_TASK]

    def _of_fitted_subjects(self, questions: Sequence[Question], task: Task, name: str) -> Sequence[Question]:
        """With --per-subject, check that each scored subject has questions, and keep only theirs."""
        if not self.config.per_subject:
            return questions
        subjects = {
            question.subject for question in sample(task, self.loader.config.limit, self._seed).questions
        }
        if lacking := subjects - ({question.subject for question in questions} - {""}):
            raise LabError(
                f"{name} has no question of the subject '{min(lacking)}'. "
                "Add some, or leave out --per-subject."
            )
        return [question for question in questions if question.subject in subjects]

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

    def _unlabelled_for(self, task: Task, reserved: Sequence[Question] = ()) -> Sequence[Question]:
        """Add the instruction to the unlabelled questions, and drop scored, trained and `reserved` ones."""
        if self.unlabelled is None:
            return ()
        name, given = self.unlabelled.name, self.unlabelled.questions
        asked = [question.with_instruction(task.instruction) for question in given]
        kept = without_hashes(
            without(asked, [*task.questions, *task.demonstrations, *reserved]), self.trained
        )
        why = f"in {task.name}{', labelled' * bool(reserved)} or trained on"
        if not kept:
            raise LabError(f"{name}: every question is {why}. Give other questions.")
        if len(kept) < len(given):
            say(f"{name}: left out {len(given) - len(kept):,} that are {why}.")
        lacking = {q.subject for q in task.questions} - {q.subject for q in kept}
        if self.config.per_subject and lacking:
            raise LabError(
                f"{name} has no question of the subject '{min(lacking)}'. "
                "Add some, or leave out --per-subject."
            )
        return kept

    def _scored_only(self, task: Task, prompt: PromptConfig) -> Case:
        (scored,), as_one = self.loader.eval_sets([task], [prompt]), pooled(task)
        sets = set(scored.shown.values())
        for_others = (
            sets.pop() if len(sets) == 1 else demonstrations(as_one, prompt.shots, 0, self._seed)[WHOLE_TASK]
        )
        return Case(scored, as_one.topic, {**scored.shown, WHOLE_TASK: for_others})

    def _in_orders(
        self, task: Task, prompt: PromptConfig, examples: list[Examples], unlabelled: Sequence[Question]
    ) -> Case:
        """The pre-trained model always gets the plain style, as it has no chat template."""
        config, as_one, uses_base = self.config, pooled(task), self._needs("base")
        base_prompt = PromptConfig(self._base_shots, prompt.format)
        case = replace(self._scored_only(task, prompt), examples=examples)
        own = case.as_in_use("unlabelled", unlabelled) if unlabelled else None
        if uses_base:
            case = replace(case, base_scored=self.loader.eval_sets([task], [base_prompt])[0])
        if self._needs("start"):
            case = replace(case, shared=own or case.scored)

        all_orders = orders(config.examples, config.orders, self._seed)
        for draw, drawn in enumerate(examples):
            ordered = PromptConfig(config.examples - 1, prompt.format, prompt.style, IN_ORDERS, draw)
            if self._needs("labels") or (uses_base and not own) or self._needs("start"):
                case.labelled.append(asked_in_orders(as_one, drawn, prefixes(all_orders), ordered))
            if uses_base and own:
                taught = replace(
                    base_prompt, demonstrations="examples", draw=draw if base_prompt.shots else 0
                )
                case.matched.append(own)
                case.base_matched.append(EvalSet(own.task, taught, _by_subject(unlabelled, drawn)))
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
