"""The two kinds of study: one model's schemes against its base, and several models against each other."""

from collections.abc import Sequence

from alignment_lab.commands.harness import Harness
from alignment_lab.commands.jobs import Jobs
from alignment_lab.data_gen.schemes import BASE, Scheme
from alignment_lab.eval.exam import Exam
from alignment_lab.eval.predictions import Predictions
from alignment_lab.eval.summary import Row, point_figures, summarize
from alignment_lab.models.adapters import adapter_fingerprint
from alignment_lab.models.loading import Model
from alignment_lab.progress import say
from alignment_lab.questions.prompts import Style
from alignment_lab.questions.protocol import Assignment, Setting
from alignment_lab.questions.sampling import sample
from alignment_lab.questions.tokens import answer_tokens
from alignment_lab.recipe import Recipe
from alignment_lab.runs import Checkpoint, Run
from alignment_lab.tracking import Log, Tracker


def compare_schemes(
    recipe: Recipe,
    schemes: dict[str, Scheme],
    assignments: Sequence[Assignment],
    run: Run,
    tracker: Tracker,
    train: bool,
) -> list[Row]:
    model = Model(recipe.model)
    jobs = Jobs(recipe, schemes, model, run)
    harness = Harness(model, run)
    exams = harness.exams(assignments)
    final_exams = [exam for exam in exams if exam.setting.shots in recipe.eval.final_shots]
    early_exams = _early_exams(recipe, assignments, exams)
    wanted = [job for job in jobs.planned if train or jobs.is_finished(job)]
    if len(wanted) < len(jobs.planned):
        say(f"Not trained yet, and left out: {', '.join(j.label for j in jobs.planned if j not in wanted)}")
    run.begin(recipe)

    with tracker.track(BASE, {"scheme": BASE}) as log:
        base = harness.predictions(f"[1/{len(wanted) + 1}] {BASE}", {Checkpoint(): exams})
        rows = _rows(base, log, final=True)
    base_by_exam = {(exam.task, exam.setting): each for exam, each in zip(exams, base, strict=True)}
    base_on_subset = [
        point_figures(base_by_exam[exam.task, exam.setting].only([item.question.id for item in exam.items]))
        for exam in early_exams
    ]
    for number, job in enumerate(wanted, 2):
        label = f"[{number}/{len(wanted) + 1}] {job.label}"
        with tracker.track(job.label, {"scheme": job.name, "seed": job.seed}) as log:
            *early, last = jobs.checkpoints(job, label, log)
            scored = harness.predictions(label, dict.fromkeys(early, early_exams) | {last: final_exams})
            early_rows = _rows(scored[: -len(final_exams)], log, final=False)
            rows += [
                row | {BASE: same} for row, same in zip(early_rows, base_on_subset * len(early), strict=True)
            ]
            rows += _rows(scored[-len(final_exams) :], log, final=True)
    return rows


def compare_models(
    recipe: Recipe, assignments: Sequence[Assignment], run: Run, tracker: Tracker
) -> list[Row]:
    """Every model is checked before the first is scored, and only one is in memory at a time."""
    waiting = []
    for family, stages in recipe.models.items():
        for name, stage in stages.items():
            model = Model(recipe.model.model_copy(update={"name": stage.name, "revision": stage.revision}))
            styles = stage.styles or recipe.eval_styles
            _check_styles(model, styles)
            checkpoint = Checkpoint.in_folder(stage.adapter) if stage.adapter else Checkpoint()
            if checkpoint.adapter:
                adapter_fingerprint(checkpoint.adapter)
            waiting.append(({"family": family, "stage": name}, model, checkpoint, styles))
    run.begin(recipe)

    rows = []
    for number, (labels, model, checkpoint, styles) in enumerate(waiting, 1):
        harness = Harness(model, run, labels)
        exams = harness.exams([each for each in assignments if each.setting.style in styles])
        name = " ".join(labels.values())
        with tracker.track(name, labels) as log:
            scored = harness.predictions(f"[{number}/{len(waiting)}] {name}", {checkpoint: exams})
            rows += _rows(scored, log, final=True)
        model.release()
    return rows


def _check_styles(model: Model, styles: Sequence[Style]) -> None:
    for style in styles:
        answer_tokens(model.tokenizer, "paren", style)


def _early_exams(recipe: Recipe, assignments: Sequence[Assignment], exams: Sequence[Exam]) -> list[Exam]:
    """What the checkpoints before the last one get: zero-shot, on a fixed subset of each task."""
    limit = recipe.eval.checkpoint_limit
    return [
        exam.only(
            {
                question.id
                for question in sample(
                    assignment.population or assignment.task, limit, recipe.eval.seed
                ).questions
            }
        )
        for assignment, exam in zip(assignments, exams, strict=True)
        if limit != 0 and exam.setting.shots == 0
    ]


def _rows(predictions: Sequence[Predictions], log: Log, final: bool) -> list[Row]:
    rows = [summarize(each) | {"final": final} for each in predictions]
    for row in rows:
        series = f"{'final' if final else 'checkpoints'}/{row['task']}/{Setting.of(row)}"
        log(
            series,
            row["step"] or 0,
            {key: value for key, value in row.items() if key not in ("seed", "shots", "draw")},
        )
    return rows
