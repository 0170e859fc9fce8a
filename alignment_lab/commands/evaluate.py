"""`alignment-lab eval`: any model or adapter on any task."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import chain
from operator import or_
from typing import TYPE_CHECKING, Literal

from pydantic import JsonValue

from alignment_lab import distributed
from alignment_lab.calibration.stored import read_results
from alignment_lab.config.keywords import OneOrMore, PathLike, command_line
from alignment_lab.config.prompt import Format, Style
from alignment_lab.config.recipe import Demonstrations, Device, Precision
from alignment_lab.config.wording import Wording
from alignment_lab.eval.adapter_scales import open_scaled, scaled_sources
from alignment_lab.eval.evaluator import Evaluation, model_fingerprint, score
from alignment_lab.eval.model_source import AnyModel
from alignment_lab.eval.receipts import Receipts
from alignment_lab.eval.results import Result, record
from alignment_lab.eval.samples import samples_destination, write_samples
from alignment_lab.eval.task_loader import TaskLoader
from alignment_lab.hashing import digest
from alignment_lab.progress import say
from alignment_lab.questions.tasks import QuestionSource
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.runs.model_ref import ModelRef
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
    adapter_scale: OneOrMore[float] | str | None = None,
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
    sources, loader = scaled_sources(model, keywords, "eval"), TaskLoader.of(task, keywords, "eval")
    source = sources[0]
    eval_sets = loader.eval_sets(loader.tasks(trained_hashes(source.adapter)), loader.config.prompts())
    destination = samples_destination(samples) if samples else None
    distributed.join(source.config.device)
    run = Run(out or new_folder("eval"), "eval")

    command = command_line("eval", evaluate, keywords)
    config = {"model": source.config.model_dump(mode="json"), "eval": loader.config.model_dump(mode="json")}

    receipts = Receipts(run, sources, loader, eval_sets)
    if not destination and (stored := receipts.stored_rows()):
        _note_other_wording(stored[-1].model, loader.wording)
        run.begin(command, loader.fingerprint(eval_sets))
        return _publish(read_results(run, stored), run)

    models = open_scaled(sources, run)
    _note_other_wording(models[-1].ref, loader.wording)
    encoded = [models[0].scorer.encode(each) for each in eval_sets]
    evaluations = [[Evaluation(run, one.ref, one.scorer, each) for each in encoded] for one in models]
    of_models = distributed.on_main(lambda: _fingerprint(models, loader.uses_chat))
    run.begin(command, of_models | loader.fingerprint(eval_sets))
    results = [_score_and_record(each, config) for each in evaluations]
    receipts.write(results)

    def report() -> "Results":
        if destination:
            write_samples(chain(*evaluations), destination)
        return _publish(list(chain(*results)), run)

    return distributed.on_main(report)


def _publish(results: Sequence[Result], run: Run) -> "Results":
    from alignment_lab.report.results import publish  # pandas is slow to import.

    with run.locked():
        return publish(results, run)


def _note_other_wording(model: ModelRef, wording: Wording) -> None:
    if model.training.diff(Fingerprint({"prompt wording": digest(wording.model_dump())})):
        say(f"Note: {model.label} was trained on prompts in other words. For those, give its --prompt file.")


def _fingerprint(models: Sequence[AnyModel], chat: bool) -> Fingerprint:
    return reduce(or_, (model_fingerprint(each.scorer, chat).of(each.ref.id) for each in models))


def _score_and_record(evaluations: Sequence[Evaluation], config: Mapping[str, JsonValue]) -> list[Result]:
    """Score one model, and store its rows."""
    run, model = evaluations[0].run, evaluations[0].model

    def measure() -> list[Result]:
        results = [each.result() for each in evaluations]
        record(run, model, config, results)
        return results

    with run.locked(model):
        score(evaluations, model.label)
        return distributed.on_main(measure)
