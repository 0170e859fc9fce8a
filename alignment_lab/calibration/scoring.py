"""Scoring the aligned and the base model on what a calibration needs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

from alignment_lab import distributed
from alignment_lab.calibration.calibrator import MeantFor
from alignment_lab.calibration.cases import Case, CasePlanner
from alignment_lab.calibration.fitting import StoredCase
from alignment_lab.calibration.probes import score_with_probes, stored_probe
from alignment_lab.errors import LabError
from alignment_lab.eval.evaluator import Evaluation, model_fingerprint, score
from alignment_lab.eval.model_source import AnyModel
from alignment_lab.hashing import digest
from alignment_lab.models.endpoint import SERVED
from alignment_lab.models.scorer import Scorer
from alignment_lab.questions.encoded import EncodedEvalSet
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.runs.model_ref import ModelRef
from alignment_lab.runs.run import Run

_BASE_FOLDER = "pre-trained"


@contextmanager
def scored_cases(
    run: Run,
    command: str,
    planner: CasePlanner,
    cases: Sequence[Case],
    scaled: Sequence[AnyModel],
    base: AnyModel | None,
) -> Iterator[list[StoredCase]]:
    """Begin the run, and score the base and then the aligned model at each adapter scale.

    Only one model is in memory at a time. No other calibration enters the directory until the block ends.
    """
    aligned = scaled[-1]
    # At scale 0 the base model is scored, but here it stands for the adapter, and takes its name.
    scaled = [replace(each, ref=replace(aligned.ref, variant=each.ref.variant)) for each in scaled]
    asked = dict.fromkeys(each for case in cases for each in case.of_aligned)
    encoded = {each: aligned.scorer.encode(each) for each in asked}
    of_scales = [_evaluations(run, model, encoded) for model in scaled]
    of_base = {}
    if base:
        base = replace(base, ref=ModelRef(base.ref.model, _BASE_FOLDER))
        own = {each: base.scorer.encode(each) for case in cases for each in case.of_base}
        shared = [encoded[case.shared] for case in cases if case.shared]
        own |= {each.eval_set: _for_base(each, aligned.scorer, base.scorer) for each in shared}
        of_base = _evaluations(run, base, own)
    with run.alone():
        run.begin(command, distributed.on_main(lambda: _fingerprint(planner, cases, scaled, base)))
        if base:
            score(list(of_base.values()), "base")
            base.release(keeping=aligned)
        for evaluations in of_scales:
            score_with_probes(list(evaluations.values()), "aligned")
        yield distributed.on_main(
            lambda: [_stored(case, planner, each, of_base) for case in cases for each in of_scales]
        )


def _evaluations(
    run: Run, model: AnyModel, encoded: Mapping[EvalSet, EncodedEvalSet]
) -> dict[EvalSet, Evaluation]:
    return {eval_set: Evaluation(run, model.ref, model.scorer, each) for eval_set, each in encoded.items()}


def _for_base(encoded: EncodedEvalSet, aligned: Scorer, base: Scorer) -> EncodedEvalSet:
    """Encode the aligned model's prompts for the base model, in the former's chat template if need be."""
    if encoded.prompt.style == "plain" or base.template_digest == aligned.template_digest:
        return base.encode(encoded.eval_set)
    if base.tokenizer_digest != aligned.tokenizer_digest or base.tokenizer_digest == SERVED:
        raise LabError(
            f"undo gives both models the same prompts, but {base.name} has neither the chat template nor the "
            f"tokenizer of {aligned.name}. Use --style plain, or choose base-kl."
        )
    if (longest := max(len(item.ids) for item in encoded.items)) > base.max_length:
        raise LabError(
            f"undo gives both models the same prompts, and one of {longest:,} tokens is too long for "
            f"{base.name}. Set --max-length {base.max_length}."
        )
    return encoded


def _fingerprint(
    planner: CasePlanner, cases: Sequence[Case], scaled: Sequence[AnyModel], base: AnyModel | None
) -> Fingerprint:
    """Digest everything that the calibrators depend on. The choice of methods is no part of it."""
    loader, unlabelled = planner.loader, planner.unlabelled.questions if planner.unlabelled else ()
    options = planner.config.model_dump(exclude={"methods"})
    options["tasks and prompts"] = [f"{case.scored.task.name} {case.scored.prompt}" for case in cases]
    options["unlabelled questions"] = digest([[each.text, each.options, each.subject] for each in unlabelled])
    if planner.labelled:
        options["labelled questions"] = digest([case.labelled[0].digests for case in cases])
    options["base weights"] = base.scorer.weights if base else None
    options["adapter scales"] = [_scale(model.ref) for model in scaled]
    of_model = model_fingerprint(scaled[-1].scorer, loader.uses_chat).of("the aligned model")
    return Fingerprint(options) | of_model | loader.fingerprint([case.scored for case in cases])


def _scale(model: ModelRef) -> float:
    return cast(float, model.variant.get("adapter_scale", 1.0))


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
        labelled_name=planner.config.labelled,
        tuned=of_aligned[case.shared].file.name if case.shared else None,
        start=of_base[case.shared].file.name if case.shared else None,
        per_subject=planner.config.per_subject,
    )


def _meant_for(case: Case, evaluation: Evaluation) -> MeantFor:
    scorer, task, prompt = evaluation.scorer, case.scored.task, case.scored.prompt
    return MeantFor(
        model=scorer.name,
        weights=scorer.weights,
        adapter=scorer.adapter_digest,
        adapter_scale=_scale(evaluation.model),
        precision=scorer.precision.partition("-")[0],  # nf4-bf16 is asked for as nf4
        tokenizer=scorer.tokenizer_digest,
        chat_template=scorer.template_digest if prompt.style == "chat" else None,
        task=task.name,
        topic=case.topic,
        instruction=task.instruction,
        wording=task.wording,
        options=max(len(question.options) for question in task.questions),
        probe=stored_probe(evaluation),
        format=prompt.format,
        style=prompt.style,
        shots=prompt.shots,
        demonstrations={subject: list(shown) for subject, shown in case.shown.items() if shown},
    )
