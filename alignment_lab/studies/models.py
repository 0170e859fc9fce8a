"""The models of a study: each set of weights, with the schemes that are trained on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from alignment_lab import distributed
from alignment_lab.config.prompt import Style
from alignment_lab.config.recipe import ModelConfig, Recipe
from alignment_lab.eval.evaluator import model_fingerprint
from alignment_lab.eval.model_source import ModelSource, OpenModel
from alignment_lab.questions.encoded import EncodedEvalSet
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.overlap import all_hashes
from alignment_lab.questions.tokens import answer_tokens
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.training_record import trained_hashes
from alignment_lab.studies.study import Study
from alignment_lab.training.plan import Job, plan_jobs
from alignment_lab.training.schemes import Scheme


@dataclass(frozen=True, eq=False)
class StudyModel:
    """A base model with its training jobs or, in a recipe that lists `models`, one stage of a family."""

    ref: ModelRef
    opened: OpenModel
    recipe: Recipe
    styles: Sequence[Style]
    jobs: Sequence[Job] = ()
    _encoded: dict[EvalSet, EncodedEvalSet] = field(default_factory=dict, repr=False)

    def ref_of(self, job: Job, step: int | None = None, adapter: Path | None = None) -> ModelRef:
        return ModelRef(
            self.ref.model, job.name, job.seed, job.variant, step=step, adapter=adapter, parent=self.ref
        )

    def plan_jobs(self, study: Study, schemes: Mapping[str, Scheme]) -> list[Job]:
        variants = [variant for variant in study.variants if variant.recipe.model == self.recipe.model]
        model = self.opened.model
        return plan_jobs(variants, schemes, study.source, model.tokenizer, model.max_length)

    def encode(self, eval_sets: Sequence[EvalSet]) -> list[EncodedEvalSet]:
        """Encode those in this model's styles, once for the model and all its checkpoints."""
        wanted = [each for each in eval_sets if each.prompt.style in self.styles]
        for eval_set in wanted:
            if eval_set not in self._encoded:
                self._encoded[eval_set] = self.opened.scorer.encode(eval_set)
        return [self._encoded[each] for each in wanted]

    def release(self) -> None:
        """Free its memory for the next model."""
        self._encoded.clear()
        self.opened.model.release()


def plan_models(study: Study, schemes: Mapping[str, Scheme]) -> list[StudyModel]:
    """Check every model and tokenise every training row. No weights are read, and nothing is written."""
    recipe = study.recipe
    stages = [plan_stage(study, family, stage) for family, named in recipe.models.items() for stage in named]
    models = stages or [plan_base(study, config, schemes) for config in base_configs(study)]
    models[0].opened.model.require_device()
    return models


def base_configs(study: Study) -> list[ModelConfig]:
    """The distinct base models of a sweep. A recipe that lists `models` has none."""
    return [] if study.recipe.models else list(dict.fromkeys(each.recipe.model for each in study.variants))


def plan_base(study: Study, config: ModelConfig, schemes: Mapping[str, Scheme]) -> StudyModel:
    first = next(variant for variant in study.variants if variant.recipe.model == config)
    ref, opened = ModelRef(config.name, variant=first.of_model), ModelSource(config).open(study.run)
    model = StudyModel(ref, opened, first.recipe, first.recipe.eval_styles)
    return replace(model, jobs=model.plan_jobs(study, schemes))


def plan_stage(study: Study, family: str, name: str) -> StudyModel:
    recipe, stages = study.recipe, study.recipe.models[family]
    stage, first = stages[name], next(iter(stages))
    config = recipe.model.model_copy(update={"name": stage.name, "revision": stage.revision})
    opened, styles = ModelSource(config, stage.adapter).open(study.run), stage.styles or recipe.eval_styles
    for style in styles:
        answer_tokens(opened.model.tokenizer, "paren", style, recipe.wording)
    parent = None if name == first else ModelRef(stages[first].name, family=family, stage=first)
    ref = replace(opened.ref, seed=None, variant={}, alias=None, family=family, stage=name, parent=parent)
    return StudyModel(ref, opened, recipe, styles)


def models_fingerprint(models: Sequence[StudyModel]) -> Fingerprint:
    def joined() -> Fingerprint:
        fingerprint = Fingerprint()
        for each in models:
            fingerprint |= model_fingerprint(each.opened.scorer, "chat" in each.styles).of(each.ref.id)
        return fingerprint

    return distributed.on_main(joined)  # It reads a local model's files, which one process is enough for.


def hashes_trained_on(study: Study, models: Sequence[StudyModel]) -> set[str]:
    """The questions that no model of the run may be scored on.

    A finished training counts with the questions that it reached, and any other with all that it may reach.
    """
    records = study.run.trainings()
    found = {each for record in records.values() for each in record.questions}
    for model in models:
        found.update(trained_hashes(model.ref.adapter))
        for job in model.jobs:
            if model.ref_of(job).id not in records:
                found.update(all_hashes(job.questions_reached(job.train.max_steps)))
    return found
