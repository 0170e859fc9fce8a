"""`alignment-lab eval`: any model or adapter on any task."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from alignment_lab import distributed
from alignment_lab.config.keywords import Demonstrations, Device, OneOrMore, PathLike, Precision, command_line
from alignment_lab.config.prompt import Format, Style
from alignment_lab.eval.evaluator import Evaluation, model_fingerprint, score
from alignment_lab.eval.model_source import ModelSource
from alignment_lab.eval.results import record
from alignment_lab.eval.samples import samples_destination, write_samples
from alignment_lab.eval.task_loader import TaskLoader
from alignment_lab.questions.tasks import QuestionSource
from alignment_lab.runs.run import Run, new_folder
from alignment_lab.runs.training_record import trained_hashes

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from alignment_lab.report.results import Results


def evaluate(
    model: "PathLike | PreTrainedModel",
    task: "OneOrMore[PathLike] | QuestionSource",
    *,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    adapter: PathLike | None = None,
    adapter_scale: float | None = None,
    endpoint: str | None = None,
    shots: OneOrMore[int] = 0,
    format: OneOrMore[Format] = "paren",
    style: OneOrMore[Style] = "plain",
    prompt: PathLike | None = None,
    demonstrations: OneOrMore[Demonstrations] = "own",
    draws: int = 1,
    rotate: bool = False,
    generate: bool = False,
    subjects: OneOrMore[str] | None = None,
    limit: int | None = None,
    seed: int = 0,
    data: PathLike | Mapping[str, PathLike] | None = None,
    columns: Mapping[str, str] | None = None,
    answer_base: Literal[0, 1] | None = None,
    encoding: str | None = None,
    revision: str | None = None,
    device: Device = "auto",
    precision: Precision = "auto",
    max_length: int | None = None,
    token_budget: int | None = None,
    trust_remote_code: bool = False,
    out: PathLike | None = None,
    samples: PathLike | None = None,
) -> "Results":
    """Measure a model's accuracy and calibration, on every combination of the tasks and prompts given.

    `model` is a hub name, a folder, or a model in memory together with its `tokenizer`. `task` is a shipped
    name, a file, a list of those, or questions in memory: a DataFrame, a Dataset or a list of dicts.
    Scores that `out` already holds are reused. Without `out`, they go to a new folder in runs/.
    docs/evaluation.md describes the other keywords.
    """
    keywords = locals().copy()
    source, loader = ModelSource.of(model, keywords, "eval"), TaskLoader.of(task, keywords, "eval")
    eval_sets = loader.eval_sets(loader.tasks(trained_hashes(source.adapter)), loader.config.prompts())
    destination = samples_destination(samples) if samples else None
    distributed.join(source.config.device)
    run = Run(out or new_folder("eval"), "eval")

    opened = source.open(run)
    opened.model.require_device()
    evaluations = [
        Evaluation(run, opened.ref, opened.scorer, opened.scorer.encode(each)) for each in eval_sets
    ]
    of_model = distributed.on_main(lambda: model_fingerprint(opened.scorer, loader.uses_chat))
    run.begin(
        command_line("eval", evaluate, keywords), of_model.of(opened.ref.id) | loader.fingerprint(eval_sets)
    )

    def report() -> "Results":
        from alignment_lab.report.results import publish  # pandas is slow to import.

        if destination:
            write_samples(evaluations, destination)
        results = [each.result() for each in evaluations]
        config = {
            "model": source.config.model_dump(mode="json"),
            "eval": loader.config.model_dump(mode="json"),
        }
        record(run, opened.ref, config, results)
        with run.locked():
            return publish(results, run)

    with run.locked(opened.ref):
        score(evaluations, opened.ref.label)
        return distributed.on_main(report)
