"""`alignment-lab study --dry-run`: what a study would do, worked out without the weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from shutil import disk_usage
from typing import NamedTuple

from alignment_lab.config.recipe import ModelConfig
from alignment_lab.config.sweeps import Overrides
from alignment_lab.errors import LabError
from alignment_lab.eval.task_loader import TaskLoader
from alignment_lab.models.fast.prefix_tree import PrefixTree
from alignment_lab.models.memory import MemoryEstimate, device_memory
from alignment_lab.questions.encoded import EncodedEvalSet
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.rotations import Encode, rotations_of
from alignment_lab.report.plan import Plan, PlannedJob
from alignment_lab.studies.models import StudyModel, base_configs, hashes_trained_on, plan_base, plan_stage
from alignment_lab.studies.scoring import for_earlier_checkpoints, for_final_checkpoint
from alignment_lab.studies.study import Study, open_study
from alignment_lab.studies.training import StudyTrainer, checkpoints
from alignment_lab.tracking.tracker import Tracker
from alignment_lab.training.plan import Job
from alignment_lab.training.schemes import load_schemes

_PREDICTION_BYTES = 400  # of one question in a file of predictions, compressed


class _Cost(NamedTuple):
    questions: int
    tokens: int
    disk_bytes: int


def dry_run(recipe: str | Path, overrides: Overrides = (), *, out: str | Path | None = None) -> Plan:
    """Plan a study without reading weights or writing anything, and list every problem that it would meet."""
    study = open_study(recipe, overrides, out)
    plan = Plan(study.run.path)
    with _noting_problem(plan):
        Tracker(study.recipe.wandb, study.run)
    models = list(_models(study, plan))
    eval_sets = list(_eval_sets(study, hashes_trained_on(study, models), plan))
    for model in models:
        with _noting_problem(plan):
            _add_jobs(study, model, eval_sets, plan)
        with _noting_problem(plan):
            StudyTrainer(study, model).check(read_weights=False)
        model.release()
    folder = next(each for each in (study.run.path, *study.run.path.resolve().parents) if each.exists())
    if plan.disk_bytes > (free := disk_usage(folder).free):
        plan.problems.append(f"The disk has only {free / 1e9:.1f} GB free. Use another --out.")
    return plan


@contextmanager
def _noting_problem(plan: Plan) -> Iterator[None]:
    try:
        yield
    except LabError as error:
        if str(error) not in plan.problems:
            plan.problems.append(str(error))


def _models(study: Study, plan: Plan) -> Iterator[StudyModel]:
    for family, stages in study.recipe.models.items():
        for stage in stages:
            with _noting_problem(plan):
                yield plan_stage(study, family, stage)
    for config in base_configs(study):
        with _noting_problem(plan):
            yield _base_with_sound_schemes(study, config, plan)


def _base_with_sound_schemes(study: Study, config: ModelConfig, plan: Plan) -> StudyModel:
    """Each scheme is planned by itself, so that one that fails does not hide the others."""
    model = plan_base(study, config, {})
    jobs: dict[str, Job] = {}
    for entry in study.recipe.schemes:
        with _noting_problem(plan):
            schemes = load_schemes([entry], study.recipe.schemes)
            jobs |= {model.ref_of(job).id: job for job in model.plan_jobs(study, schemes)}
    return replace(model, jobs=list(jobs.values()))


def _eval_sets(study: Study, trained: set[str], plan: Plan) -> Iterator[EvalSet]:
    recipe = study.recipe
    for task in recipe.eval.tasks:
        with _noting_problem(plan):
            loader = TaskLoader(recipe.eval.model_copy(update={"tasks": [task]}), recipe.data, recipe.wording)
            yield from loader.eval_sets(loader.tasks(trained), recipe.base_prompts())


def _add_jobs(study: Study, model: StudyModel, eval_sets: Sequence[EvalSet], plan: Plan) -> None:
    encoded, config, memory = model.encode(eval_sets), model.recipe.eval, MemoryEstimate(model.opened.model)
    encode = model.opened.scorer.encode
    plan.jobs.append(PlannedJob(model.ref.label, *_cost(encoded, encode)))
    peak = memory.scoring(max((len(item.ids) for each in encoded for item in each.items), default=0))
    earlier = _cost(for_earlier_checkpoints(encoded, config) if model.jobs else [], encode)
    final = _cost(for_final_checkpoint(encoded, config) if model.jobs else [], encode)
    for job in model.jobs:
        steps, tokens, adapter = job.train.max_steps, job.step_tokens(), memory.adapter_bytes(job.recipe.lora)
        before = sum(map(job.train.saves_at, range(1, steps)))
        cost = _Cost(*(before * each + last for each, last in zip(earlier, final, strict=True)))
        plan.jobs.append(
            PlannedJob(
                model.ref_of(job).label,
                cost.questions,
                cost.tokens,
                cost.disk_bytes + (before + 1) * adapter,
                steps=steps,
                trained_tokens=tokens.total,
                checkpoints=before + 1,
                trained_already=bool(checkpoints(study.run, model, job)),
            )
        )
        peak = max(peak, memory.training(tokens.largest // job.train.accumulation_steps, adapter))
    _add_memory(model, peak, memory.weights, plan)


def _add_memory(study_model: StudyModel, peak: float, weights: float, plan: Plan) -> None:
    model = study_model.opened.model
    plan.memory_bytes[f"{model.name} ({model.precision}, {model.device})"] = peak
    model.require_device()
    if weights > (available := device_memory(model.device)):
        raise LabError(
            f"{model.name} takes {weights / 1e9:.1f} GB in {model.precision}, and the device has "
            f"{available / 1e9:.1f} GB. Set model.precision=nf4, or use a larger device."
        )


def _cost(plain: Sequence[EncodedEvalSet], encode: Encode) -> _Cost:
    """Tokens are the distinct ones, with one more for each question's format identifier.

    Each rotation counts as a question, and so does each written answer. Its length is not known beforehand.
    """
    rotated = [rotations_of(each, encode).encoded for each in plain if each.checks.rotate]
    encoded = [*plain, *filter(None, rotated), *(each for each in plain if each.checks.generate)]
    questions = sum(len(each.items) for each in encoded)
    tokens = sum(len(PrefixTree([item.ids for item in each.items]).tokens) for each in encoded)
    return _Cost(questions, questions + tokens, questions * _PREDICTION_BYTES)
