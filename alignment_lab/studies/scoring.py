"""What each model and checkpoint of a study is scored on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from alignment_lab import distributed
from alignment_lab.config.recipe import EvalConfig, Recipe
from alignment_lab.eval.evaluator import Evaluation, score
from alignment_lab.eval.measures import Measurements, measure_scores
from alignment_lab.eval.results import Result, record
from alignment_lab.models.local import LocalScorer
from alignment_lab.progress import say
from alignment_lab.questions.encoded import EncodedEvalSet
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.sampling import sample
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.run import Run
from alignment_lab.studies.models import StudyModel
from alignment_lab.studies.training import checkpoints


def for_final_checkpoint(encoded: Sequence[EncodedEvalSet], config: EvalConfig) -> list[EncodedEvalSet]:
    return [each for each in encoded if each.prompt.shots in config.final_shots]


def for_earlier_checkpoints(encoded: Sequence[EncodedEvalSet], config: EvalConfig) -> list[EncodedEvalSet]:
    """The checkpoints before the last are scored zero-shot, on a fixed subset of each task."""
    if config.checkpoint_limit == 0:
        return []
    subsets = (
        each.only(
            {question.id for question in sample(each.task, config.checkpoint_limit, config.seed).questions}
        )
        for each in encoded
        if each.prompt.shots == 0
    )
    return [subset for subset in subsets if subset.items]


@dataclass(eq=False)
class _BaseOnSubsets:
    """The base model's metrics on the questions of the earlier checkpoints, each computed once."""

    evaluations: Sequence[Evaluation]
    _known: dict[EvalSet, Measurements] = field(default_factory=dict)

    def on(self, subset: EncodedEvalSet) -> Measurements:
        if subset.eval_set not in self._known:
            whole = next(each for each in self.evaluations if each.encoded.eval_set is subset.eval_set)
            predictions = whole.predictions().only([item.question.id for item in subset.items])
            self._known[subset.eval_set] = measure_scores(predictions.scores, intervals=False)
        return self._known[subset.eval_set]


@dataclass(frozen=True)
class Scoring:
    """All the evaluations of a base model, of a stage, or of one training with its checkpoints."""

    ref: ModelRef
    recipe: Recipe
    final: Sequence[Evaluation]
    earlier: Sequence[Evaluation] = ()
    base: _BaseOnSubsets | None = None

    def run_in(self, run: Run, label: str) -> list[Result]:
        """Score what is missing, then measure and record all of it. The caller holds the model's lock."""
        score([*self.earlier, *self.final], label)

        def measure() -> list[Result]:
            results = [each.result(self.base.on(each.encoded)) for each in self.earlier if self.base]
            results += [each.result() for each in self.final]
            record(run, self.ref, self.recipe.model_dump(mode="json"), results)
            return results

        return distributed.on_main(measure)


def plan_scorings(run: Run, model: StudyModel, eval_sets: Sequence[EvalSet]) -> list[Scoring]:
    """The model itself comes first, and then each of its trainings that has finished."""
    encoded, config = model.encode(eval_sets), model.recipe.eval
    own = [Evaluation(run, model.ref, model.opened.scorer, each) for each in encoded]
    scorings, base = [Scoring(model.ref, model.recipe, own)], _BaseOnSubsets(own)
    if not model.jobs:
        return scorings
    final, earlier = for_final_checkpoint(encoded, config), for_earlier_checkpoints(encoded, config)

    def evaluations(checkpoint: ModelRef, wanted: Sequence[EncodedEvalSet]) -> list[Evaluation]:
        scorer = LocalScorer(model.opened.model, checkpoint.adapter)
        return [Evaluation(run, checkpoint, scorer, each) for each in wanted]

    trained = distributed.on_main(lambda: [checkpoints(run, model, job) for job in model.jobs])
    for job, (*before, last) in (
        (job, found) for job, found in zip(model.jobs, trained, strict=True) if found
    ):
        of_earlier = [each for checkpoint in before for each in evaluations(checkpoint, earlier)]
        scorings.append(Scoring(last, job.recipe, evaluations(last, final), of_earlier, base))
    if left_out := [
        model.ref_of(job).label for job, found in zip(model.jobs, trained, strict=True) if not found
    ]:
        say(f"Not trained yet, and left out: {', '.join(left_out)}")
    return scorings
