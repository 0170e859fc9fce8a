"""What a calibration recommends, and how its answer sets and thresholds did, as tables and sentences."""

from collections.abc import Iterator, Sequence

import pandas as pd

from alignment_lab.calibration.selection import Recommendation, recommend
from alignment_lab.eval.calibrated import NONE, Calibration, Decisions
from alignment_lab.eval.pooling import Group
from alignment_lab.report.markup import Table
from alignment_lab.report.wording import listed, number, signed

DECISION_LEGEND = (
    "Coverage is the share of answer sets that hold the right answer. The model answers at or above the "
    "threshold, and 'error' is among those answers. Calibration and both guarantees hold only for questions "
    "like those that they were fitted on."
)


def calibrations_of(methods: Sequence[Group]) -> list[Calibration]:
    return [group.first.calibration for group in methods if group.first.calibration]


def recommendation(methods: Sequence[Group]) -> Recommendation:
    return recommend(calibrations_of(methods))


def scale_of(group: Group) -> str:
    """Return `adapter scale 0.5`, or nothing if the adapter is used as it is."""
    scale = group.model.variant.get("adapter_scale")
    return "" if scale is None else f"adapter scale {scale}"


def fit_table(methods: Sequence[Group]) -> Table:
    """Tabulate what the recommendation rests on, and how much the fits vary with the draw of examples."""
    calibrations = calibrations_of(methods)
    rows = {each.method: _validation_cells(each) for each in calibrations}
    if any(each.draws[1:] for each in calibrations):
        for each in calibrations:
            rows[each.method]["T sd"] = number(each.spread("temperature"), 2)
            rows[each.method]["ECE sd"] = number(each.spread("ece"))
    return Table(recommendation(methods).text, _cells(rows))


def decision_tables(methods: Sequence[Group]) -> Iterator[Table]:
    """Yield the table of answer sets and thresholds, if any were asked for."""
    decided = {each.method: each.decisions for each in calibrations_of(methods) if each.decisions}
    if decided:
        rows = {method: _decision_cells(decisions) for method, decisions in decided.items()}
        yield Table(" ".join([_promise(next(iter(decided.values()))), *_shortfalls(decided)]), _cells(rows))


def _cells(rows: dict[str, dict[str, str]]) -> pd.DataFrame:
    return pd.DataFrame(list(rows.values()), index=pd.Index(list(rows), name="method"))


def _validation_cells(calibration: Calibration) -> dict[str, str]:
    validation = calibration.cross_validation
    if validation is None:
        return {"CV NLL": "-"}
    cells = {"CV NLL": number(validation.nll), "gain": "-", "95% interval": "-"}
    if calibration.method != NONE:
        gain, margin = validation.gain, validation.margin
        cells["gain"] = signed(gain)
        if margin is not None:
            cells["95% interval"] = f"{signed(gain - margin)} to {signed(gain + margin)}"
    return cells


def _decision_cells(decisions: Decisions) -> dict[str, str]:
    cells: dict[str, str] = {}
    if decisions.target_coverage:
        cells |= {"coverage": number(decisions.coverage), "set size": number(decisions.set_size, 2)}
    if decisions.max_error:
        cells["threshold"] = number(decisions.threshold)
        cells |= {"answered": number(decisions.answered), "error": number(decisions.error_when_answered)}
    return cells


def _promise(decisions: Decisions) -> str:
    aims = []
    if decisions.target_coverage:
        aims.append(f"answer sets for a coverage of {decisions.target_coverage:g}")
    if decisions.max_error:
        aims.append(
            f"thresholds for an error of at most {decisions.max_error:g} "
            f"(with probability {decisions.threshold_level:g})"
        )
    held_out = f"{decisions.n_held_out:,} held-out labelled questions"
    return f"On the scored questions: {listed(aims)}, set on {held_out}."


def _shortfalls(decided: dict[str, Decisions]) -> Iterator[str]:
    """Say what the labels cannot support, and how many would."""
    if needed := next(iter(decided.values())).labels_for_sets:
        yield (
            "The labels are too few for that coverage, so each set holds every option: "
            f"about {needed:,} are needed."
        )
    lacking = {name: each for name, each in decided.items() if each.max_error and each.threshold is None}
    if not lacking:
        return
    whose = "any method" if len(lacking) == len(decided) else listed([f"'{name}'" for name in lacking])
    counts = [each.labels_for_threshold for each in lacking.values() if each.labels_for_threshold]
    remedy = "Even the surest answers were wrong too often: raise --max-error."
    if counts:
        remedy = f"About {min(counts):,} are needed, or a higher --max-error."
    yield f"The labels cannot support a threshold for {whose}, so predict would always abstain. {remedy}"
