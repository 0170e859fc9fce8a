"""`alignment-lab study --dry-run`: what a study would do, from configuration, tokenizer and data alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from shutil import disk_usage

from alignment_lab.commands.contests import SchemeExams, StagedModel
from alignment_lab.commands.harness import Harness
from alignment_lab.commands.jobs import Jobs
from alignment_lab.commands.opening import Study, open_study
from alignment_lab.config.sweeps import Overrides
from alignment_lab.contenders import Contender
from alignment_lab.errors import LabError
from alignment_lab.models.fast.prefix_tree import Ints, PrefixTree
from alignment_lab.models.loading import Model
from alignment_lab.models.memory import MemoryEstimate, device_memory
from alignment_lab.questions.encoded import EncodedEvalSet
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.report.forecast import Forecast, PlannedJob
from alignment_lab.tracking import Tracker
from alignment_lab.training.schemes import load_schemes

_PREDICTION_BYTES = 400  # of one question in a file of predictions, compressed


def dry_run(recipe: str | Path, overrides: Overrides = (), *, out: str | Path | None = None) -> Forecast:
    """Plan a study without reading weights or writing anything. It lists every problem that it finds."""
    study = open_study(recipe, overrides, out)
    settings, forecast = study.recipe, Forecast(study.run.path)
    with _noting(forecast):
        Tracker(settings.wandb, study.run)
    assignments = []
    for task in settings.eval.tasks:
        with _noting(forecast):
            assignments += study.assignments([task])
    for family, stages in settings.models.items():
        for name in stages:
            with _noting(forecast):
                _plan_stage(StagedModel.of(settings, family, name), study, assignments, forecast)
    for model in dict.fromkeys(variant.recipe.model for variant in study.variants if not settings.models):
        with _noting(forecast):
            _plan_schemes(Model(model), study, assignments, forecast)
    free = disk_usage(
        next(folder for folder in (study.run.path, *study.run.path.resolve().parents) if folder.exists())
    ).free
    if forecast.disk_bytes > free:
        forecast.problems.append(f"The disk has only {free / 1e9:.1f} GB free. Use another --out.")
    return forecast


@contextmanager
def _noting(forecast: Forecast) -> Iterator[None]:
    try:
        yield
    except LabError as error:
        if str(error) not in forecast.problems:
            forecast.problems.append(str(error))


def _plan_stage(stage: StagedModel, study: Study, assignments: Sequence[EvalSet], forecast: Forecast) -> None:
    exams = Harness(stage.model, study.run).exams([a for a in assignments if a.setting.style in stage.styles])
    forecast.jobs.append(PlannedJob(stage.checkpoint.of.label, *_load(exams)))
    _note_memory(stage.model, MemoryEstimate(stage.model).scoring(_longest(exams)), forecast)


def _plan_schemes(model: Model, study: Study, assignments: Sequence[EvalSet], forecast: Forecast) -> None:
    variants = [variant for variant in study.variants if variant.recipe.model == model.settings]
    exams = SchemeExams.of(study.recipe, assignments, Harness(model, study.run).exams(assignments))
    footprint = MemoryEstimate(model)
    forecast.jobs.append(PlannedJob(Contender(variant=variants[0].of_model).label, *_load(exams.base)))
    peak, early, final = footprint.scoring(_longest(exams.base)), _load(exams.early), _load(exams.final)
    for entry in study.recipe.schemes:
        with _noting(forecast):
            jobs = Jobs(model, study, load_schemes([entry], study.recipe.schemes))
            jobs.check_run(weights=False)
            listed = {job.name for job in forecast.jobs}
            for job in (job for job in jobs.planned if job.label not in listed):
                train, steps = job.plan.train, job.plan.step_tokens()
                before = sum(map(train.saves_at, range(1, train.max_steps)))
                adapter = footprint.adapter_bytes(job.plan.recipe.lora)
                questions, tokens, size = (before * a + b for a, b in zip(early, final, strict=True))
                size += (before + 1) * adapter
                done = job.contender in jobs.finished()
                forecast.jobs.append(
                    PlannedJob(
                        job.label, questions, tokens, size, train.max_steps, steps.total, before + 1, done
                    )
                )
                peak = max(peak, footprint.training(steps.largest // train.accumulation_steps, adapter))
    _note_memory(model, peak, forecast)


def _note_memory(model: Model, peak: float, forecast: Forecast) -> None:
    forecast.memory_bytes[f"{model.name} ({model.precision}, {model.device})"] = peak
    weights, available = MemoryEstimate(model).weights, device_memory(model.device)
    if weights > available:
        forecast.problems.append(
            f"{model.name} takes {weights / 1e9:.1f} GB in {model.precision}, and the device has "
            f"{available / 1e9:.1f} GB. Set model.precision=nf4, or use a larger device."
        )


def _load(exams: Sequence[EncodedEvalSet]) -> tuple[int, int, int]:
    """Questions, distinct tokens, and bytes on disk."""
    questions = sum(len(exam.items) for exam in exams)
    # Each question adds the identifier to its prompt.
    tokens = questions + sum(_distinct([item.ids for item in exam.items]) for exam in exams)
    return questions, tokens, questions * _PREDICTION_BYTES


def _distinct(contexts: Sequence[Ints]) -> int:
    return len(PrefixTree(contexts).tokens)


def _longest(exams: Sequence[EncodedEvalSet]) -> int:
    return max((len(item.ids) for exam in exams for item in exam.items), default=0)
