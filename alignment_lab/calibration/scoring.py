"""Scoring the aligned and the base model on what a calibration needs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from alignment_lab import distributed
from alignment_lab.calibration.assessment import StoredCase
from alignment_lab.calibration.calibrator import MeantFor
from alignment_lab.calibration.cases import Case, CasePlanner
from alignment_lab.eval.evaluator import Evaluation, model_fingerprint, score
from alignment_lab.eval.model_source import OpenModel
from alignment_lab.hashing import digest
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.runs import layout
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.run import Run

_BASE_FOLDER = "pre-trained"


def score_cases(
    run: Run,
    command: str,
    planner: CasePlanner,
    cases: Sequence[Case],
    aligned: OpenModel,
    base: OpenModel | None,
) -> list[StoredCase]:
    """Begin the run and score both models, with only one in memory at a time."""
    of_aligned = _evaluations(run, aligned, [each for case in cases for each in case.of_aligned])
    of_base = {}
    if base:
        base = replace(base, ref=ModelRef(base.ref.model, _BASE_FOLDER))
        of_base = _evaluations(run, base, [each for case in cases for each in case.of_base])
    run.begin(command, distributed.on_main(lambda: _fingerprint(planner, cases, aligned, base)))
    if base:
        with run.locked(base.ref):
            score(list(of_base.values()), "base")
        if base.model is not aligned.model:
            base.model.release()
    with run.locked(aligned.ref):
        score(list(of_aligned.values()), "aligned")
    return distributed.on_main(lambda: [_stored(case, planner, of_aligned, of_base) for case in cases])


def _evaluations(run: Run, model: OpenModel, eval_sets: Sequence[EvalSet]) -> dict[EvalSet, Evaluation]:
    return {
        each: Evaluation(run, model.ref, model.scorer, model.scorer.encode(each))
        for each in dict.fromkeys(eval_sets)
    }


def _fingerprint(
    planner: CasePlanner, cases: Sequence[Case], aligned: OpenModel, base: OpenModel | None
) -> Fingerprint:
    """Everything that the calibrators depend on. Adding a method changes none of it."""
    loader, unlabelled = planner.loader, planner.unlabelled.questions if planner.unlabelled else ()
    options = planner.config.model_dump(exclude={"methods"})
    options["format of the run directory"] = layout.FORMAT_VERSION
    options["tasks and prompts"] = [f"{case.scored.task.name} {case.scored.prompt}" for case in cases]
    options["unlabelled questions"] = digest([[each.text, each.options, each.subject] for each in unlabelled])
    options["base weights"] = base.scorer.weights if base else None
    of_model = model_fingerprint(aligned.scorer, loader.uses_chat).of("the aligned model")
    return Fingerprint(options) | of_model | loader.fingerprint([case.scored for case in cases])


def _stored(
    case: Case,
    planner: CasePlanner,
    of_aligned: Mapping[EvalSet, Evaluation],
    of_base: Mapping[EvalSet, Evaluation],
) -> StoredCase:
    return StoredCase(
        meant_for=_meant_for(case, of_aligned[case.scored]),
        scored=of_aligned[case.scored].file.name,
        base_scored=of_base[case.base_scored].file.name if case.base_scored else None,
        labelled=[of_aligned[each].file.name for each in case.labelled],
        matched=[of_aligned[each].file.name for each in case.matched],
        base_matched=[of_base[each].file.name for each in case.base_matched],
        examples=[
            {subject: [q.id for q in drawn] for subject, drawn in draw.items()} for draw in case.examples
        ],
        unlabelled=planner.unlabelled.name if planner.unlabelled else None,
    )


def _meant_for(case: Case, evaluation: Evaluation) -> MeantFor:
    scorer, task, prompt = evaluation.scorer, case.scored.task, case.scored.prompt
    return MeantFor(
        model=scorer.name,
        weights=scorer.weights,
        adapter=scorer.adapter_digest,
        adapter_scale=evaluation.model.variant.get("adapter_scale", 1.0),
        precision=scorer.precision.partition("-")[0],  # nf4-bf16 is asked for as nf4
        tokenizer=scorer.tokenizer_digest,
        chat_template=scorer.template_digest if prompt.style == "chat" else None,
        task=task.name,
        topic=case.topic,
        instruction=task.instruction,
        wording=task.wording,
        format=prompt.format,
        style=prompt.style,
        shots=prompt.shots,
        demonstrations={subject: list(shown) for subject, shown in case.shown.items() if shown},
    )
