"""Which prompts each of the two models must answer, to calibrate one task in one setting."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from alignment_lab.calibration.calibrator import WHOLE_TASK
from alignment_lab.calibration.methods import FROM_BASE, FROM_LABELS, METHODS, Method
from alignment_lab.calibration.orders import IN_ORDERS, asked_in_orders, heads, orders
from alignment_lab.config.prompt import PromptConfig, prompt_grid
from alignment_lab.config.recipe import Distinct, Name, NotEmpty
from alignment_lab.config.schema import Several
from alignment_lab.contenders import trained_marks
from alignment_lab.errors import LabError
from alignment_lab.eval.assignments import assign_all
from alignment_lab.eval.options import EvalOptions
from alignment_lab.progress import say
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.files import read_questions
from alignment_lab.questions.overlap import without, without_hashes
from alignment_lab.questions.question import Question, Task
from alignment_lab.questions.sampling import demonstrations, hold_out, pooled

Examples = dict[str, tuple[Question, ...]]
"""By subject, or under `WHOLE_TASK`."""


class CalibrateOptions(EvalOptions):
    base: Name | None = None
    base_revision: str | None = None
    methods: Annotated[Several[Method], NotEmpty, Distinct] | None = None
    examples: Annotated[int, Field(ge=1, le=64)] = 5
    orders: Annotated[int, Field(ge=1, le=5040)] = 120
    draws: PositiveInt = 3
    per_subject: bool = False
    unlabelled: Path | None = None
    base_shots: NonNegativeInt | None = None

    def chosen_methods(self) -> list[Method]:
        """`none` is always among them, since gains are judged against it."""
        wanted = self.methods or [method for method in METHODS if self.base or method not in FROM_BASE]
        return [method for method in METHODS if method == "none" or method in wanted]


@dataclass(frozen=True)
class Case:
    scored: EvalSet
    """The aligned model on the questions that are reported."""
    base_scored: EvalSet | None
    topic: str
    shown: Examples
    """The demonstrations of `scored`, and under `WHOLE_TASK` those for any other subject."""
    examples: list[Examples]
    """For each draw, as are the lists below. They are empty where no method needs them."""
    labelled: list[EvalSet] = field(default_factory=list)
    matched: list[EvalSet] = field(default_factory=list)
    base_matched: list[EvalSet] = field(default_factory=list)


def plan_cases(options: CalibrateOptions) -> list[Case]:
    methods = options.chosen_methods()
    if options.base is None and set(methods) & set(FROM_BASE):
        raise LabError("base-kl and daca match the pre-trained model. Name it with --base.")
    if options.unlabelled and not set(methods) & set(FROM_BASE):
        raise LabError("Only base-kl and daca use --unlabelled. Choose one of them, and give --base.")
    if (options.base_shots or 0) > options.examples:
        raise LabError(
            "The base model's shots are among the examples. Lower --base-shots or raise --examples."
        )
    grid = prompt_grid(options.shots, options.format, options.style, options.demonstrations, draws=1)
    cases = []
    for task in options.tasks():
        # A task with no demonstration split gives up at most half its questions for further draws.
        draws = max(1, min(options.draws, len(task.questions) // (2 * options.examples)))
        whole = hold_out(task, max(draws * options.examples, *options.shots), options.seed)
        examples, unlabelled = _draw_examples(whole, options), _unlabelled(whole, options)
        cases += [_case(whole, setting, examples, unlabelled, options) for setting in grid]
    return cases


def _draw_examples(task: Task, options: CalibrateOptions) -> list[Examples]:
    """No example is a question of the task. Draws that would repeat an earlier one are left out."""
    if options.per_subject:
        lacking = {q.subject for q in task.questions} - ({q.subject for q in task.demonstrations} - {""})
        if lacking:
            raise LabError(
                f"{task.name} has no demonstrations of the subject '{min(lacking)}', so it cannot be fitted "
                "per subject. Add some, or leave out --per-subject."
            )
    source = task if options.per_subject else pooled(task)
    source = replace(source, demonstrations=tuple(without(source.demonstrations, task.questions)))
    drawn = (demonstrations(source, options.examples, draw, options.seed) for draw in range(options.draws))
    distinct: dict[tuple[frozenset[Question], ...], Examples] = {}
    for each in drawn:
        distinct.setdefault(tuple(map(frozenset, each.values())), each)
    if len(distinct) < options.draws:
        say(f"{task.name} has examples for {len(distinct)} of the {options.draws} draws.")
    return list(distinct.values())


def _unlabelled(task: Task, options: CalibrateOptions) -> Sequence[Question]:
    if options.unlabelled is None:
        return ()
    columns = {ours: theirs for ours, theirs in options.columns.items() if ours != "answer"}
    read = read_questions(options.unlabelled, columns=columns, labelled=False)
    kept = without_hashes(
        without(read, [*task.questions, *task.demonstrations]), trained_marks(options.adapter)
    )
    if not kept:
        raise LabError(
            f"{options.unlabelled}: every question is in {task.name} or trained on. Give other questions."
        )
    if len(kept) < len(read):
        say(f"{options.unlabelled}: left out {len(read) - len(kept):,} in {task.name} or trained on.")
    lacking = {q.subject for q in task.questions} - {q.subject for q in kept}
    if options.per_subject and lacking:
        raise LabError(
            f"{options.unlabelled} has no question of the subject '{min(lacking)}'. "
            "Add some, or leave out --per-subject."
        )
    return kept


def _case(
    task: Task,
    setting: PromptConfig,
    examples: list[Examples],
    unlabelled: Sequence[Question],
    options: CalibrateOptions,
) -> Case:
    """The pre-trained model always gets the plain style, as it has no chat template."""
    methods, as_one = set(options.chosen_methods()), pooled(task)
    base_setting = PromptConfig(
        options.examples if options.base_shots is None else options.base_shots, setting.format
    )
    uses_base = bool(methods & set(FROM_BASE))
    scored, *base_scored = assign_all(
        [task], [setting, *[base_setting] * uses_base], options.choice(), options.word_picking
    )
    shown = dict(scored.shown)
    sets = set(shown.values())
    shown[WHOLE_TASK] = (
        sets.pop() if len(sets) == 1 else demonstrations(as_one, setting.shots, 0, options.seed)[""]
    )
    case = Case(scored, base_scored[0] if uses_base else None, as_one.topic, shown, examples)

    whole_orders = orders(options.examples, options.orders, options.seed)
    for draw, drawn in enumerate(examples):
        ordered = PromptConfig(options.examples - 1, setting.format, setting.style, IN_ORDERS, draw)
        if methods & set(FROM_LABELS) or (uses_base and not unlabelled):
            case.labelled.append(asked_in_orders(as_one, drawn, heads(whole_orders), ordered))
        if uses_base and unlabelled:
            own = replace(as_one, name=f"{task.name}-unlabelled", questions=tuple(unlabelled), partial="")
            case.matched.append(EvalSet(own, setting, _by_subject(unlabelled, shown)))
            taught = replace(base_setting, demonstrations="examples", draw=draw if base_setting.shots else 0)
            case.base_matched.append(EvalSet(own, taught, _by_subject(unlabelled, drawn)))
        elif uses_base:
            # The last positions are among the heads, so the aligned model need not be asked again.
            case.matched.append(case.labelled[-1])
            case.base_matched.append(
                asked_in_orders(as_one, drawn, whole_orders, replace(ordered, style="plain"))
            )
    return case


def _by_subject(questions: Sequence[Question], shown: Examples) -> Examples:
    other = shown.get(WHOLE_TASK) or next(iter(shown.values()))
    return {question.subject: shown.get(question.subject, other) for question in questions}
