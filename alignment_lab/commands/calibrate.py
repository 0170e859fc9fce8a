"""`alignment-lab calibrate`: score what the methods need, then fit and compare them."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from alignment_lab import distributed
from alignment_lab.calibration.assessment import StoredCalibration
from alignment_lab.calibration.cases import CasePlanner
from alignment_lab.calibration.config import CalibrationConfig
from alignment_lab.calibration.fitting import StoredCase
from alignment_lab.calibration.labelled import read_labelled
from alignment_lab.calibration.methods import METHODS
from alignment_lab.calibration.scoring import scored_cases
from alignment_lab.config.keywords import OneOrMore, PathLike, command_line
from alignment_lab.config.prompt import Format, Style
from alignment_lab.config.recipe import Demonstrations, Device, Precision
from alignment_lab.config.training import DataConfig
from alignment_lab.errors import LabError
from alignment_lab.eval.adapter_scales import open_scaled, scaled_sources
from alignment_lab.eval.model_source import AnyModel, ModelSource, OpenModel
from alignment_lab.eval.predictions import Predictions
from alignment_lab.eval.samples import samples_destination, write_samples
from alignment_lab.eval.task_loader import TaskLoader
from alignment_lab.questions.tasks import QuestionSource
from alignment_lab.runs.run import Run, new_folder
from alignment_lab.runs.training_record import trained_hashes

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from alignment_lab.report.results import Results


def calibrate(
    model: "PathLike | PreTrainedModel",
    task: "OneOrMore[PathLike] | QuestionSource",
    *,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    adapter: PathLike | None = None,
    adapter_scale: OneOrMore[float] | str | None = None,
    endpoint: str | None = None,
    base: "PathLike | PreTrainedModel | None" = None,
    base_revision: str | None = None,
    methods: OneOrMore[str] | None = None,
    labelled: "QuestionSource | None" = None,
    coverage: float | None = None,
    max_error: float | None = None,
    examples: int | None = None,
    orders: int | None = None,
    draws: int | None = None,
    per_subject: bool = False,
    unlabelled: "QuestionSource | None" = None,
    base_shots: int | None = None,
    shots: OneOrMore[int] = 0,
    format: OneOrMore[Format] = "paren",
    style: OneOrMore[Style] = "plain",
    prompt: PathLike | None = None,
    demonstrations: OneOrMore[Demonstrations] = "own",
    subjects: OneOrMore[str] | Mapping[str, list[str]] | None = None,
    limit: int | None = None,
    seed: int = 0,
    data: PathLike | Mapping[str, PathLike] | None = None,
    columns: Mapping[str, str] | None = None,
    answer_base: Literal[0, 1] | None = None,
    encoding: str | None = None,
    word_picking: DataConfig | None = None,
    revision: str | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    max_length: int | None = None,
    token_budget: int | None = None,
    trust_remote_code: bool = False,
    out: PathLike | None = None,
    samples: PathLike | None = None,
) -> "Results":
    """Fit each calibration method for `model`, measure it on each task, and save its calibrator in `out`.

    `model` and `task` are as in `evaluate`. `base` is the pre-trained model, which some methods match.
    `model` may be an adapter on `base`, and with `adapter=` the base is `model` itself.

    `labelled` is the questions to fit on: a file, questions in memory, or "train" or "validation" for that
    split of the task. With it, `coverage` adds answer sets and `max_error` a threshold for abstaining.
    Without it, the fit follows the paper: 5 `examples` in 120 `orders`, for 3 `draws`.
    docs/calibration.md describes the other keywords.
    """
    keywords = locals().copy()
    sources, pre_trained = _sources(keywords)
    aligned = sources[0]
    config = CalibrationConfig.of(keywords)
    # Here `draws` counts sets of examples. The scored questions get one set of demonstrations.
    loader = TaskLoader.of(task, keywords | {"draws": 1, "base_shots": None}, "calibrate")
    chosen = config.chosen_methods(has_base=pre_trained is not None, chat=loader.uses_chat)
    matching = [name for name in chosen if METHODS[name].needs in ("base", "start")]
    if matching and not pre_trained:
        raise LabError(f"{matching[0]} matches the pre-trained model. Name it with --base.")
    planner = CasePlanner(
        loader,
        config,
        chosen,
        trained_hashes(aligned.adapter),
        loader.unlabelled(unlabelled),
        () if labelled is None else read_labelled(labelled, str(config.labelled), loader),
    )
    cases = planner.cases()
    destination = samples_destination(samples) if samples else None
    distributed.join(aligned.config.device)
    run = Run(out or new_folder("calibrate"), "calibrate")

    scaled = open_scaled(sources, run)
    opened = scaled[-1]
    opened_base = _open_base(pre_trained, aligned, opened, run) if pre_trained else None

    def report(stored: list[StoredCase]) -> "Results":
        from alignment_lab.commands.refit import fit_and_publish  # pandas is slow to import.

        options = {
            "model": aligned.config.model_dump(mode="json"),
            "eval": loader.config.model_dump(mode="json"),
        }
        calibration = StoredCalibration(
            options=options | config.model_dump(mode="json"),
            methods=chosen,
            cases=stored,
            coverage=config.coverage,
            max_error=config.max_error,
            seed=loader.config.seed,
        )
        calibration.save(run)
        if destination:
            write_samples((Predictions.load(run.path / case.scored) for case in stored), destination)
        return fit_and_publish(run, calibration, chosen)

    command = command_line("calibrate", calibrate, keywords)
    with scored_cases(run, command, planner, cases, scaled, opened_base) as stored:
        return distributed.on_main(lambda: report(stored))


def _sources(keywords: Mapping[str, Any]) -> tuple[list[ModelSource], ModelSource | None]:
    """Return the aligned model at each scale of its adapter, and its base if one is known."""
    model, base = keywords["model"], keywords["base"]
    if (
        base is not None
        and isinstance(model, str | Path)
        and (Path(model).expanduser() / "adapter_config.json").is_file()
    ):
        if keywords["adapter"]:
            raise LabError(f"{model} is an adapter, and so is {keywords['adapter']}. Give only one.")
        revision = keywords["revision"] or keywords["base_revision"]
        of_adapter = {
            "adapter": model,
            "revision": revision,
            "base_revision": keywords["base_revision"] or revision,
        }
        model, keywords = base, {**keywords, **of_adapter}
    aligned = scaled_sources(model, keywords, "calibrate")
    if base is None and not aligned[0].adapter:
        if keywords["base_revision"]:
            raise LabError("--base-revision is the revision of --base, which is missing. Add it.")
        return aligned, None
    _refuse_base_inside(aligned[0].module, base)
    revision = keywords["base_revision"] or (keywords["revision"] if base is None else None)
    base = model if base is None else base
    tokenizer = None if isinstance(base, str | Path) else keywords["tokenizer"]
    of_base = {
        **keywords,
        "adapter": None,
        "endpoint": None,
        "adapter_scale": None,
        "revision": revision,
        "tokenizer": tokenizer,
    }
    return aligned, ModelSource.of(base, of_base, "calibrate")


def _refuse_base_inside(aligned: Any, base: Any) -> None:
    """PEFT puts an adapter into the layers of the model that it is given, which is then no base any more."""
    if hasattr(aligned, "peft_config") and any(part is base for part in aligned.modules()):
        raise LabError(
            "base is part of model, and holds its adapter. Give the base's name or folder, or load it again."
        )


def _open_base(base: ModelSource, aligned: ModelSource, opened: AnyModel, run: Run) -> AnyModel:
    """An adapter's base is loaded once for both, unless the adapter brings a tokenizer of its own."""
    if not isinstance(opened, OpenModel):
        return base.beside(aligned, opened).open_any(run)
    own = base.open(run)
    if (
        base.module is None
        and aligned.module is None
        and base.config == aligned.config
        and own.model.tokenizer_digest == opened.model.tokenizer_digest
    ):
        return opened.without_adapter()
    return own
