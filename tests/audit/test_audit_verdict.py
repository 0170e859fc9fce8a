"""What an audit says about made-up scores, whose truth is known."""

import numpy as np
import pytest
from made_up import HOSTILE, MadeUp, world
from scipy.special import log_softmax

import alignment_lab as lab
from alignment_lab.audits.power import questions_needed
from alignment_lab.audits.record import AuditRecord
from alignment_lab.eval.paired import Change, Pair, paired_changes
from alignment_lab.eval.scores import Scores
from alignment_lab.runs.model_ref import ModelRef

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_drawing")]


def audited(*checkpoints, start=None, name="tuned", n=400, limit=400, **record):
    """Each of `checkpoints` is the options of `made_up.scored`, at steps 10, 20 and so on."""
    run = MadeUp("run", "audit", n=n).base(start or {})
    rows = [each | {"step": 10 * i, "final": i == len(checkpoints)} for i, each in enumerate(checkpoints, 1)]
    run.add(ModelRef("m", name, parent=ModelRef("m")), *rows)
    AuditRecord(limit=limit, command=["alignment-lab", "audit", "my folder"], **record).save(run.run)
    return lab.write_report("run")


def said(audit):
    return " ".join(audit.table().split())


def test_the_step_is_the_first_from_which_the_change_is_shown_throughout():
    audit = audited(
        {"sharpness": 3}, {"sharpness": 1.01, "only": range(30)}, {"sharpness": 3}, {"sharpness": 3}
    )
    assert "Overconfidence rose" in said(audit) and "The tuned model is overconfident" in said(audit)
    assert "shown from step 30 on. At step 20 it was" in said(audit)
    assert "on 30 questions, so it may have begun earlier" in said(audit)
    assert [each.n for each in audit.histories[0].curve] == [30] * 5
    assert audit.next_steps[0].command.endswith("--method undo")


def test_a_model_that_is_still_underconfident_is_not_called_overconfident():
    audit = audited({"sharpness": 0.6}, start={"sharpness": 0.2})
    assert "Underconfidence fell" in said(audit) and "The tuned model is underconfident" in said(audit)
    assert "overconfidence rose" not in (said(audit) + audit.report.read_text()).lower()
    assert not any("calibrate" in each.command for each in audit.next_steps)


@pytest.mark.parametrize(
    ("change", "sentence"),
    [
        ({"identifier": 0.9}, "The format changed, and the answers are not shown to have."),
        ({"sharpness": 2}, "The answers changed, and the format is not shown to have."),
        ({"sharpness": 2, "identifier": 0.9}, "Both the format and the answers changed."),
        ({"sharpness": 1.001}, "Neither the format nor the answers are shown to have changed."),
    ],
)
def test_the_format_and_the_answers_are_told_apart(change, sentence):
    assert sentence in said(audited(change))


@pytest.mark.parametrize(("margin", "failed"), [(-0.001, True), (0.001, False)])
def test_only_the_lower_end_of_the_interval_fails_an_audit(margin, failed):
    row = audited({"sharpness": 3}).rows[-1]
    limit = row["overconfidence_change_low"] + margin
    assert limit < row["overconfidence_change"]
    assert audited({"sharpness": 3}, fail_above=limit).failed is failed


def test_too_few_questions_are_said_to_be_and_more_are_suggested():
    audit = audited({"sharpness": 1.1}, n=20, limit=20, available={"quiz": 5000})
    assert "No change in overconfidence is shown" in said(audit)
    assert "20 questions are too few" in said(audit)
    (command,) = (each.command for each in audit.next_steps if "narrow" in each.reason)
    assert command.startswith("alignment-lab audit 'my folder' --limit ")
    assert f"about {int(command.split()[-1]):,} questions for 0.02 in overconfidence" in said(audit)


def test_the_number_of_questions_needed_shows_the_change_about_four_times_in_five():
    logits, answers = world(50_000)
    rng = np.random.default_rng(2)  # The logits and the answers were drawn with the seeds 0 and 1.
    before = Scores(log_softmax(logits, axis=1), answers)
    after = Scores(log_softmax(1.1 * logits + 0.5 * rng.normal(size=logits.shape), axis=1), answers)

    def sample(count):
        index = rng.choice(len(answers), count, replace=False)
        return Pair(before.take(index), after.take(index))

    truth = np.mean((after.confidence - after.correct) - (before.confidence - before.correct))
    needed = questions_needed(sample(200), "overconfidence", Change(truth))
    shown = [paired_changes([sample(needed)])["overconfidence"].direction for _ in range(100)]
    assert truth > 0.02 and 0.65 < np.mean(shown) < 0.97


def test_a_folders_name_stays_text_on_the_page():
    page = audited({"sharpness": 2}, name=HOSTILE, notes=[HOSTILE]).report.read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page
