"""Which figures a run gets. A chart is a figure that has not been drawn yet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from alignment_lab.eval.compare import Analysis, Curve, Difference
from alignment_lab.eval.pooling import Group, TaskKey, grouped
from alignment_lab.hashing import digest
from alignment_lab.report.panels import Panel, Panels
from alignment_lab.report.repair import calibrations_of, scale_of
from alignment_lab.report.scales import SCALE_CAPTION, scale_panels
from alignment_lab.report.sections import LEADING_METRICS, TaskResults, by_task, compared_metrics, swept_keys
from alignment_lab.report.tables import calibration_title
from alignment_lab.report.wording import listed, task_title, without_keys
from alignment_lab.runs.model_ref import distinct_slug, slug

_PAPERS_METRICS = ("accuracy", "ece", "confidence")


@dataclass(frozen=True)
class Chart:
    name: str
    """The name of its files, without their ending."""
    title: str
    caption: str
    panels: list[Panel]
    task: TaskKey | None = None
    """None if it is about all tasks."""
    kind: str = "other"
    """`levels` for a task's overview."""


def charts_of(analysis: Analysis) -> list[Chart]:
    tasks, panels = by_task(analysis), Panels(analysis.groups)
    staged = all(group.model.family for task in tasks for group in task.models)
    charts = list(_mean_over_tasks(tasks, panels)) if staged else []
    for task in tasks:
        charts += _against_scale(task, panels)
        charts += _changes(task, panels)
        if curves := scale_panels(task.models):
            title = f"By the adapter's scale\n{task.title}"
            charts.append(Chart(f"{_file_name(task.key)}-scale", title, SCALE_CAPTION, curves, task.key))
        charts += _sweeps(task, panels)
        for methods in task.calibrations:
            charts += _of_calibration(methods, panels)
        if task.models:
            charts += _of_families(task, panels) if staged else _of_schemes(task, panels)
    return charts


def _changes(task: TaskResults, panels: Panels) -> Iterator[Chart]:
    if not (differences := task.main_differences):
        return
    baselines = list(dict.fromkeys(each.baseline.full_label for each in differences))
    against = baselines[0] if len(baselines) == 1 else "each model's own baseline"
    yield Chart(
        _file_name(task.key) + "-changes",
        f"Change from {against}\n{task_title(task.groups[0].first, (each.n for each in differences))}",
        "Each dot is a model's value minus its baseline's on the same questions, and each line is a 95% "
        "interval. A filled dot means that the interval excludes zero. Overconfidence is confidence minus "
        "accuracy, and is best at zero, so a rise helps a model that starts below zero. Lower is better for "
        "NLL (negative log-likelihood) and ECE (expected calibration error).",
        [panels.changes(differences, metric) for metric in _leading_metrics(differences)],
        task.key,
    )


def _sweeps(task: TaskResults, panels: Panels) -> Iterator[Chart]:
    differences = [each for each in task.main_differences if not each.group.first.method]
    for key in swept_keys([each.group for each in differences]):
        yield Chart(
            f"{_file_name(task.key)}-sweep-{slug(key)}",
            f"Change from the baseline, by {key}\n{task.title}",
            f"The change from the baseline at each value of {key}, with its 95% interval.",
            [panels.sweep(differences, metric, key) for metric in _leading_metrics(differences)],
            task.key,
        )


def _leading_metrics(differences: Sequence[Difference]) -> list[str]:
    return [metric for metric in compared_metrics(differences) if metric in LEADING_METRICS]


def _of_schemes(task: TaskResults, panels: Panels) -> Iterator[Chart]:
    """Yield the paper's Fig. 7, the curves and the reliability diagrams. Each swept model gets its own."""
    metrics = (*_PAPERS_METRICS, task.format_metric)
    for same in grouped(task.models, lambda group: str(_model_keys(group))):
        keys = _model_keys(same[0])
        groups = [without_keys(group, keys) for group in same]
        model = " ".join(keys.values())
        name, heading = _file_name(task.key, model), f"{model or same[0].model.model} on "
        title = heading + task_title(same[0].first, (group.first.n for group in same))
        has_lines = len({group.model.is_base for group in groups}) > 1
        caption = "The final checkpoints, with the base model as lines. " * has_lines
        caption += "Each interval is for one model alone, and not for a difference between two."
        yield Chart(
            name, title, caption, [panels.levels(groups, each) for each in metrics], task.key, "levels"
        )
        if curves := [_without_keys(curve, keys) for curve in task.curves if curve.base in same]:
            yield Chart(
                f"{name}-training",
                f"{heading}{task_title(same[0].first, (curve.n for curve in curves))}, 0-shot",
                "The base model (step 0) and every checkpoint, all on the same questions. In the last panel, "
                "a scheme that changes only the format goes straight up."
                + " Faint lines are single seeds, and bold ones their mean."
                * any(g.seeds[1:] for g in groups),
                [panels.curves(curves, metric) for metric in (*metrics, "drift")]
                + [panels.curves(curves, task.format_metric, against_drift=True)],
                task.key,
            )
        yield _reliability(name, title, groups, panels)


def _of_families(task: TaskResults, panels: Panels) -> Iterator[Chart]:
    """Yield the paper's Figs. 4 and 5, and the reliability diagrams."""
    name, metrics = _file_name(task.key), (*_PAPERS_METRICS, task.format_metric)
    families = grouped(task.models, lambda group: group.model.family)
    if families[1:]:
        caption = "Each family's stages, with and without demonstrations."
        grid = [panels.stages([task.models], metric) for metric in metrics]
        yield Chart(name, task.title, caption, grid, task.key, "levels")
    for number, groups in enumerate(families, 1):
        if not families[1:] or len({group.model.stage for group in groups}) > 2:
            yield Chart(
                f"{name}-family-{number}" if families[1:] else name,
                f"{groups[0].model.family} on {task.title}",
                "One model through the stages of its alignment, from top to bottom.",
                [panels.stages([groups], metric, chain=True) for metric in metrics],
                task.key,
                "other" if families[1:] else "levels",
            )
    yield _reliability(name, task.title, task.models, panels)


def _mean_over_tasks(tasks: Sequence[TaskResults], panels: Panels) -> Iterator[Chart]:
    """Yield the paper's Fig. 3, over the tasks, formats and styles in which every model was scored."""
    everyone = {group.label for task in tasks for group in task.models}
    complete = [task for task in tasks if everyone and {group.label for group in task.models} == everyone]
    if complete[1:]:
        names = listed(list(dict.fromkeys(task.name for task in complete)))
        prompts = ", ".join(dict.fromkeys(task.key[part] for part in (1, 2) for task in complete))
        yield Chart(
            "all-tasks",
            f"Mean over {names}: {prompts}",
            "Each task and format has equal weight, whatever its number of questions.",
            [panels.stages([task.models for task in complete], metric) for metric in _PAPERS_METRICS],
        )


def _of_calibration(methods: Sequence[Group], panels: Panels) -> Iterator[Chart]:
    """Yield the paper's Fig. 8, reliability before and after each method, and the risk-coverage curves."""
    title, key, calibrations = calibration_title(methods), methods[0].task_key, calibrations_of(methods)
    name = "-".join([_calibration_name(methods[0]), *scale_of(methods[0]).split()])
    caption = "Bars are for the first draw of examples. " * any(each.fitted for each in calibrations)
    caption += "Confidence is renormalised over the letters."
    bars = [panels.methods(methods, metric) for metric in ("ece", "confidence")]
    yield Chart(name, title, caption, bars, key, "levels")
    yield _reliability(name, title, methods, panels)
    if any(each.decisions for each in calibrations):
        caption = (
            "The error on the scored questions if only the surest are answered. A dot marks a method's "
            "threshold, which was set on other questions."
        )
        yield Chart(f"{name}-risk-coverage", title, caption, [panels.risk_coverage(methods)], key)


def _against_scale(task: TaskResults, panels: Panels) -> Iterator[Chart]:
    """Yield each method's metrics against the adapter's scale, for each prompt that has several scales."""
    scaled = (methods for methods in task.calibrations if scale_of(methods[0]))
    for same in grouped(scaled, lambda methods: methods[0].prompt):
        if same[1:]:
            everyone, uncalibrated = (
                [group for methods in same for group in methods],
                [each[0] for each in same],
            )
            yield Chart(
                f"{_calibration_name(everyone[0])}-adapter-scale",
                calibration_title(everyone, with_scale=False),
                "Each method is fitted again at each scale of the adapter. Lines are 95% intervals.",
                [panels.scales(uncalibrated, "accuracy")]
                + [panels.scales(everyone, metric) for metric in ("overconfidence", "nll", "ece")],
                task.key,
                "levels",
            )


def _calibration_name(group: Group) -> str:
    return f"{distinct_slug(group.first.task)}-{group.prompt}"


def _reliability(name: str, title: str, groups: Sequence[Group], panels: Panels) -> Chart:
    caption = (
        "Accuracy in each bin of confidence, with its 95% interval shaded and its number of questions above. "
        "Points under the diagonal are overconfident."
    )
    diagrams = [panels.reliability([group]) for group in groups]
    return Chart(f"{name}-reliability", title, caption, diagrams, groups[0].task_key)


def _model_keys(group: Group) -> dict[str, str]:
    return {key: str(value) for key, value in group.model.variant.items() if key.startswith("model.")}


def _without_keys(curve: Curve, keys: dict[str, str]) -> Curve:
    variant = {key: value for key, value in curve.model.variant.items() if key not in keys}
    return replace(curve, model=replace(curve.model, variant=variant)) if keys else curve


def _file_name(task: TaskKey, model: str = "") -> str:
    """Names that become alike when they are made safe for a file system get a digest, to stay apart."""
    name = "-".join(filter(None, [*task, model]))
    return name if slug(name) == name else f"{slug(name)}-{digest(name)[:6]}"
