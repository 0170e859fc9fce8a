import json
import re

import numpy as np
import pytest
from made_up import MadeUp, analysed, page_of, world
from scipy.special import softmax

import alignment_lab as lab
from alignment_lab.calibration.methods import METHODS
from alignment_lab.eval.estimators import Mean
from alignment_lab.eval.paired import Change
from alignment_lab.eval.registry import METRICS, Metric
from alignment_lab.report.findings import movement, question, verdict
from alignment_lab.report.sections import by_task
from alignment_lab.tracking.tracker import without_questions
from alignment_lab.training.schemes import load_schemes

LOGITS, ANSWERS = world(200)
CORRECT = LOGITS.argmax(axis=1) == ANSWERS


def confidence(sharpness):
    return softmax(sharpness * LOGITS, axis=1).max(axis=1)


def test_the_page_opens_with_the_question_the_verdict_and_the_paired_changes(tmp_path, monkeypatch):
    MadeUp(tmp_path).base().scheme("sft-format", 1, identifier=0.9).scheme("sft-choice", 4)
    page, before, after = page_of(tmp_path, monkeypatch), confidence(1), confidence(4)
    rise = (after - before).mean()
    assert page.startswith(
        f"Which fine-tuning makes m overconfident? On 200 questions of quiz, the base model is right "
        f"{CORRECT.mean():.0%} of the time with a mean confidence of {before.mean():.0%}, so it is not "
        f"shown to be over- or underconfident. Overconfidence rose with sft-choice ({rise:+.3f}). Negative "
        "log-likelihood (NLL, lower is better) rose with sft-choice; no difference in accuracy is shown. "
        "Each dot is"
    )
    assert re.search(r"figures/\S+", page)[0] == "figures/quiz-paren-plain-changes.png"
    assert f"Confidence rose with sft-choice ({rise:+.3f}); no difference is shown for sft-format." in page
    assert "Format probability rose with sft-format (+0.400)" in page
    assert page.index("Provisional") < page.index("What changed") < page.index("alignment-lab study made-up")
    assert all(METRICS[metric].definition in page for metric in ("ece", "nll", "letter_mass", "drift"))
    assert f"even 100 {before[::2].mean():.3f} {before[::2].mean():.3f} {after[::2].mean():.3f}" in page
    worst = np.argsort(np.where(CORRECT, 0, before - after))[:5]
    assert re.findall(r"Question (\d+)", page) == list(map(str, worst))
    assert "Question " not in without_questions((tmp_path / "report.html").read_text())


def test_a_verdict_on_many_schemes_counts_them_and_names_the_extremes(tmp_path):
    made = MadeUp(tmp_path).base().scheme("idle", 1)
    for sharpness in range(2, 9):
        made.scheme(f"times-{sharpness}", sharpness)
    sentences = verdict(by_task(analysed(tmp_path))[0])
    most, least = ((confidence(each) - confidence(1)).mean() for each in (8, 2))
    assert len(sentences) == 3
    assert sentences[1] == (
        f"Overconfidence rose with 7 of the 8 fine-tunes, most with times-8 ({most:+.3f}) "
        f"and least with times-2 ({least:+.3f})."
    )


def test_a_model_that_is_still_underconfident_is_not_said_to_have_become_overconfident(tmp_path, monkeypatch):
    MadeUp(tmp_path).base({"sharpness": 0.1}).scheme("sft-choice", 0.5)
    page = page_of(tmp_path, monkeypatch)
    assert lab.compare(tmp_path).rows[0]["overconfidence_change_low"] > 0
    assert "so it is underconfident. Underconfidence fell with sft-choice" in page
    assert "overconfidence rose" not in page.lower()


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (0.1, 0.3, "overconfidence rose"),
        (-0.1, 0.3, "overconfidence rose"),
        (-0.3, 0.01, "underconfidence fell"),
        (0.3, 0.1, "overconfidence fell"),
        (0.1, -0.3, "underconfidence rose"),
        (-0.1, -0.3, "underconfidence rose"),
    ],
)
def test_a_change_is_named_after_the_larger_gap(before, after, said):
    assert movement("overconfidence", Change(after - before, before=before, after=after)) == said


def test_an_evaluated_model_keeps_its_name_and_is_judged_against_noise(tmp_path, monkeypatch):
    MadeUp(tmp_path, "eval", model="my-finetune").base({"sharpness": 4})
    page = page_of(tmp_path, monkeypatch)
    assert page.startswith("Is my-finetune overconfident? On 200 questions of quiz, my-finetune is right")
    assert re.search(r"so it is overconfident\. Its expected calibration error \(ECE\) of \S+ is above", page)
    assert not re.search(r"\bbase\b", page)


def test_a_study_of_stages_asks_about_alignment(tmp_path):
    MadeUp(tmp_path).stage("llama", "pre-trained").stage("llama", "chat", {"sharpness": 3})
    assert question(analysed(tmp_path)) == "Does alignment make llama overconfident?"


def test_a_calibration_describes_its_methods_and_gives_the_range_over_draws(tmp_path, monkeypatch):
    page = page_of(MadeUp(tmp_path, "calibrate").calibrated().path, monkeypatch)
    rows = json.loads((tmp_path / "results.json").read_text())
    low, high = sorted(draw["ece"] for draw in rows[1]["draws"])
    assert f"before calibration is right {CORRECT.mean():.0%} of the time" in page
    gaps = sorted(((row["overconfidence"], row["method"]) for row in rows[1:]), key=lambda gap: abs(gap[0]))
    assert (
        "nearest zero at {:+.3f} with {}, and furthest at {:+.3f} with {}.".format(*gaps[0], *gaps[-1])
        in page
    )
    assert f"Over 2 draws of examples, ECE runs from {low:.3f} to {high:.3f} with temperature" in page
    assert all(METHODS[row["method"]].description in page for row in rows)
    assert [row["ece_change"] for row in lab.compare(tmp_path).rows] == pytest.approx(
        [row["ece"] - rows[0]["ece_normalized"] for row in rows[1:]]
    )


def test_the_page_says_what_a_scheme_trains(tmp_path, monkeypatch):
    definition = load_schemes(["sft-choice"])["sft-choice"].definition()
    MadeUp(tmp_path).base().scheme("mine", 2, training={"scheme": definition})
    page = page_of(tmp_path, monkeypatch)
    assert "What is compared mine Supervised fine-tuning on the response" in page
    assert "where the loss covers the letter." in page


def test_a_new_metric_appears_in_the_tables_and_is_defined(tmp_path, monkeypatch):
    doubt = Metric("doubt", "doubt", "One minus confidence.", Mean(lambda scores: 1 - scores.confidence))
    monkeypatch.setitem(METRICS, "doubt", doubt)
    page = page_of(MadeUp(tmp_path).base().scheme("sft-choice", 2).path, monkeypatch)
    assert "Doubt One minus confidence." in page
    assert f"{(confidence(1) - confidence(2)).mean():+.3f}*" in lab.compare(tmp_path).table()


def test_results_are_rows_a_dataframe_and_a_notebook_table(tmp_path, monkeypatch):
    made = MadeUp(tmp_path).base().scheme("<i>mine", 2).scheme("<i>mine", 3, seed=1)
    page_of(made.path, monkeypatch)
    results = lab.write_report(tmp_path)
    assert results.rows == json.loads((tmp_path / "results.json").read_text())
    assert lab.compare(tmp_path).rows == json.loads((tmp_path / "changes.json").read_text())
    means = [confidence(sharpness).mean() for sharpness in (1, 2, 3)]
    assert "spread" not in results.rows[0]
    assert results.rows[1]["spread"]["confidence"] == pytest.approx(np.std(means[1:], ddof=1))
    frame = results.to_pandas()
    assert frame["confidence"].tolist() == pytest.approx(means)
    assert frame["ece_high"].tolist() == [row["intervals"]["ece"][1] for row in results.rows]
    assert "<td>&lt;i&gt;mine</td>" in results._repr_html_()
