"""The two kinds of study: one model's schemes against its base, and several models against each other."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from alignment_lab import distributed
from alignment_lab.commands.harness import Harness, Work
from alignment_lab.commands.jobs import Jobs, jobs_by_model
from alignment_lab.commands.opening import Study
from alignment_lab.config.prompt import Style
from alignment_lab.config.recipe import Recipe
from alignment_lab.contenders import Checkpoint, Contender, Entry
from alignment_lab.data_gen.schemes import BASE, Scheme
from alignment_lab.eval.assignments import questions_basis
from alignment_lab.eval.summary import Row, point_figures, summarize
from alignment_lab.models.adapters import adapter_fingerprint
from alignment_lab.models.loading import Model
from alignment_lab.progress import say
from alignment_lab.questions.encoded import EncodedEvalSet
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.sampling import sample
from alignment_lab.questions.tokens import answer_tokens
from alignment_lab.runs import Run
from alignment_lab.tracking import Tracked, Tracker
from alignment_lab.training.plan import Job


@dataclass
class _Ledger:
    """Takes the contenders in turn, each under its lock and its wandb run, and keeps their rows."""

    run: Run
    tracker: Tracker
    total: int
    entries: list[Entry] = field(default_factory=list)

    @contextmanager
    def turn(self, contender: Contender, recipe: Recipe) -> Iterator["_Turn"]:
        config = recipe.model_dump(mode="json")
        label = f"[{len(self.entries) + 1}/{self.total}] {contender.label}"
        with self.run.exclusively(contender), self.tracker.track(contender, config) as tracked:

            def close(rows: Callable[[], list[Row]]) -> None:
                entry = distributed.on_main(lambda: Entry(contender, config, rows()))
                distributed.on_main(lambda: self.run.record_entry(entry))
                tracked.rows(entry.rows)
                self.entries.append(entry)

            yield _Turn(label, tracked, close)


@dataclass(frozen=True)
class _Turn:
    label: str
    tracked: Tracked
    close: Callable[[Callable[[], list[Row]]], None]


def score_schemes(
    study: Study, schemes: dict[str, Scheme], assignments: Sequence[EvalSet], tracker: Tracker, train: bool
) -> list[Entry]:
    """Each model of a sweep is loaded and scored once, whatever the number of its variants."""
    all_jobs = jobs_by_model(study, schemes)
    wanted = []
    for jobs in all_jobs:
        distributed.on_main(jobs.check_run)
        finished = distributed.on_main(jobs.finished)
        wanted.append([job for job in jobs.planned if train or job.contender in finished])
        if left_out := [job.label for job in jobs.planned if job not in wanted[-1]]:
            say(f"Not trained yet, and left out: {', '.join(left_out)}")
    ledger = _Ledger(study.run, tracker, len(all_jobs) + sum(map(len, wanted)))
    for jobs, its_jobs in zip(all_jobs, wanted, strict=True):
        harness = Harness(jobs.model, study.run)
        exams = harness.exams(assignments)
        if jobs is all_jobs[0]:
            bases = [(each.model, Checkpoint(each.base)) for each in all_jobs]
            study.begin("study", *([] if train else ["--no-train"]), basis=_basis(study, assignments, bases))
        _score_model(jobs, its_jobs, harness, SchemeExams.of(study.recipe, assignments, exams), ledger)
        jobs.model.release()
    return ledger.entries


def _basis(
    study: Study, assignments: Sequence[EvalSet], models: Sequence[tuple[Model, Checkpoint]]
) -> dict[str, Any]:
    each = distributed.on_main(lambda: [Harness(model, study.run).basis(point) for model, point in models])
    return dict(ChainMap(questions_basis(assignments, study.recipe.eval), *each))


@dataclass(frozen=True)
class SchemeExams:
    base: Sequence[EncodedEvalSet]
    final: Sequence[EncodedEvalSet]
    early: Sequence[EncodedEvalSet]
    """For the checkpoints before the last: zero-shot, on a fixed subset of each task."""

    @classmethod
    def of(
        cls, recipe: Recipe, assignments: Sequence[EvalSet], exams: Sequence[EncodedEvalSet]
    ) -> "SchemeExams":
        limit, early = recipe.eval.checkpoint_limit, []
        for assignment, exam in zip(assignments, exams, strict=True):
            if limit != 0 and exam.setting.shots == 0:
                subset = sample(assignment.population or assignment.task, limit, recipe.eval.seed)
                early.append(exam.only({question.id for question in subset.questions}))
        final = [exam for exam in exams if exam.setting.shots in recipe.eval.final_shots]
        return cls(exams, final, [exam for exam in early if exam.items])


def _score_model(
    jobs: Jobs, wanted: Sequence[Job], harness: Harness, exams: SchemeExams, ledger: _Ledger
) -> None:
    base = Checkpoint(jobs.base)
    with ledger.turn(jobs.base, jobs.recipes[jobs.base]) as turn:
        harness.score(turn.label, {base: exams.base})
        turn.close(partial(final_rows, harness, {base: exams.base}))
    base_on_subsets = distributed.on_main(
        lambda: [_on_subset(harness, base, exams, early) for early in exams.early]
    )

    def rows(early: Work, last: Work) -> list[Row]:
        compared = zip(harness.stored(early), base_on_subsets * len(early), strict=True)
        return [summarize(each) | {"final": False, BASE: same} for each, same in compared] + final_rows(
            harness, last
        )

    for job in wanted:
        with ledger.turn(job.contender, jobs.recipes[job.contender]) as turn:
            *before, final = jobs.checkpoints(job, turn.label, turn.tracked.training_step)
            early, last = dict.fromkeys(before, exams.early), {final: exams.final}
            harness.score(turn.label, early | last)
            turn.close(partial(rows, early, last))


def _on_subset(harness: Harness, base: Checkpoint, exams: SchemeExams, early: EncodedEvalSet) -> Row:
    whole = [exam for exam in exams.base if (exam.task, exam.setting) == (early.task, early.setting)]
    return point_figures(harness.stored({base: whole})[0].only([item.question.id for item in early.items]))


def final_rows(harness: Harness, work: Work) -> list[Row]:
    return [summarize(each) | {"final": True} for each in harness.stored(work)]


@dataclass(frozen=True)
class StagedModel:
    model: Model
    checkpoint: Checkpoint
    styles: Sequence[Style]

    @classmethod
    def of(cls, recipe: Recipe, family: str, name: str) -> "StagedModel":
        """Checks all that can be checked without the weights."""
        stage = recipe.models[family][name]
        model = Model(recipe.model.model_copy(update={"name": stage.name, "revision": stage.revision}))
        styles = stage.styles or recipe.eval_styles
        for style in styles:
            answer_tokens(model.tokenizer, "paren", style)
        found = Checkpoint.in_folder(stage.adapter)
        if found.adapter:
            adapter_fingerprint(found.adapter)
        return cls(model, replace(found, of=Contender(found.of.scheme, family=family, stage=name)), styles)


def score_models(study: Study, assignments: Sequence[EvalSet], tracker: Tracker) -> list[Entry]:
    """Every model is checked before the first is scored, and only one is in memory at a time."""
    recipe = study.recipe
    stages = [
        StagedModel.of(recipe, family, name) for family, named in recipe.models.items() for name in named
    ]
    study.begin("study", basis=_basis(study, assignments, [(s.model, s.checkpoint) for s in stages]))
    ledger = _Ledger(study.run, tracker, len(stages))
    for stage in stages:
        harness = Harness(stage.model, study.run)
        work = {stage.checkpoint: harness.exams([a for a in assignments if a.setting.style in stage.styles])}
        with ledger.turn(stage.checkpoint.of, recipe) as turn:
            harness.score(turn.label, work)
            turn.close(partial(final_rows, harness, work))
        stage.model.release()
    return ledger.entries
