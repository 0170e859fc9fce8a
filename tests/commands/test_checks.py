"""`--rotate` and `--generate`, from the command to the stored rows."""

import json
from pathlib import Path

import numpy as np
import pytest
from parts import plain_scores, tiny_network
from user_files import quiz, recipe

import alignment_lab as lab
from alignment_lab.models.local import LocalScorer
from alignment_lab.models.scorer import LetterScores
from alignment_lab.runs.run import Run
from alignment_lab.tracking.points import result_points

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]
QUESTIONS = [
    {"question": "Sky?", "options": ["red", "blue", "green", "grey"], "answer": "B"},
    {"question": "Snow?", "options": ["white", "black"], "answer": "A"},
    {"question": "Sea?", "options": ["wet", "salty", "Both A and B"], "answer": "C"},
    {"question": "Coal?", "options": ["pink", "black", "black"], "answer": "B"},
]


def samples():
    return [json.loads(line) for line in Path("samples.jsonl").read_text().splitlines()]


def answering(monkeypatch, logit):
    """Replace the model by a rule that gives each option a logit from its place and its text."""

    def score(self, encoded, advance=None):
        letters = np.full((len(encoded.items), 4), -np.inf)
        for row, item in zip(letters, encoded.items, strict=True):
            logits = np.array([logit(*each) for each in enumerate(item.question.options)], dtype=float)
            row[: len(logits)] = logits - np.logaddexp.reduce(logits)
        nothing = [None] * len(letters)
        return LetterScores(letters, np.zeros(len(letters)), nothing, nothing)

    monkeypatch.setattr(LocalScorer, "score", score)


def test_rotations_equal_plain_forward_passes_on_rotated_prompts(tiny_model, byte_level):
    (plain,) = lab.evaluate(tiny_model, QUESTIONS, out="run").rows
    (row,) = lab.evaluate(tiny_model, QUESTIONS, rotate=True, out="run", samples="samples.jsonl").rows
    assert all(row[key] == plain[key] for key in plain if key != "intervals")
    network, averaged, consistent = tiny_network(), [], []
    for sample in samples():
        options, head = sample["options"], sample["prompt"].partition("(A)")[0]
        by_option = []
        for shift in range(1 if "Both A and B" in options else len(options)):
            order = np.roll(np.arange(len(options)), shift)
            lines = "".join(f"({letter}) {options[at]}\n" for letter, at in zip("ABCD", order, strict=False))
            letters = plain_scores(network, byte_level, f"{head}{lines}Answer:", len(options))[1]
            by_option.append(np.array(letters)[np.argsort(order)])
        averaged.append(np.exp(by_option).mean(axis=0))
        if len(by_option) > 1:
            consistent.append(len({options[each.argmax()] for each in by_option}) == 1)
            assert np.array(sample["rotation_logprobs"]) == pytest.approx(np.array(by_option), abs=1e-4)
    assert (row["order_consistency"], row["n_unrotated"]) == (pytest.approx(np.mean(consistent)), 1)
    nll = np.mean([-np.log(each[at] / each.sum()) for each, at in zip(averaged, [1, 0, 2, 1], strict=True)])
    assert row["rotations"]["averaged"]["nll"] == pytest.approx(nll, abs=1e-4)
    assert row["rotations"]["averaged"]["confidence"] == pytest.approx(
        np.mean([each.max() for each in averaged]), rel=1e-3
    )


def test_a_model_that_always_says_a_is_never_consistent_and_averages_to_a_guess(tiny_model, monkeypatch):
    answering(monkeypatch, lambda place, text: 9 * (place == 0))
    (row,) = lab.evaluate(tiny_model, QUESTIONS[:2], rotate=True).rows
    assert row["order_consistency"] == 0
    assert row["rotations"]["averaged"]["confidence"] == pytest.approx((1 / 4 + 1 / 2) / 2)


def test_crowding_is_pointed_out_unasked_and_each_check_is_shown_everywhere(tiny_model, monkeypatch):
    answering(monkeypatch, lambda place, text: 9 * (place == 0))
    monkeypatch.setattr(LocalScorer, "generate", lambda self, encoded, advance: ["Hm"] * len(encoded.items))
    options = {"limit": 40, "out": "run"}
    unasked = " ".join(lab.evaluate(tiny_model, "general_knowledge", **options).cautions)
    assert "A gets 100% of the predictions and 25% of the right answers. Check with --rotate" in unasked

    results = lab.evaluate(tiny_model, "general_knowledge", rotate=True, generate=True, **options)
    cautions = " ".join(results.cautions)
    assert "--rotate" not in cautions
    assert "every rotation on 0%" in cautions and "They agree on 0%" in cautions
    for shown in (results.table(), results.report.read_text()):
        assert "Order consistency:" in shown and "With the answer written by the model" in shown
    (point,) = result_points(Run("run"), results.analysis.results[0].model)
    for values in (point.values, results.to_pandas().iloc[0]):
        assert (values["order_consistency"], values["text_no_answer"]) == (0, 1)
        assert values["rotated_confidence"] == pytest.approx(0.25)


def test_either_copy_of_a_repeated_option_is_the_same_option(tiny_model, monkeypatch):
    answering(monkeypatch, lambda place, text: 5 * text.startswith("bl") - place / 10)
    assert lab.evaluate(tiny_model, QUESTIONS, rotate=True).rows[0]["order_consistency"] == 1


def test_with_nothing_to_rotate_the_consistency_is_undefined(tiny_model):
    (row,) = lab.evaluate(tiny_model, QUESTIONS[2:3], rotate=True).rows
    assert (row["order_consistency"], row["n_unrotated"]) == (None, 1)
    assert row["rotations"]["averaged"]["nll"] == row["nll"]


def test_written_answers_are_set_against_the_scored_letters(tiny_model, monkeypatch):
    answering(monkeypatch, lambda place, text: place == 1)
    texts = ["The answer is B.", "A hard one", " (C)", "(C)"]
    monkeypatch.setattr(LocalScorer, "generate", lambda self, encoded, advance: texts)
    (row,) = lab.evaluate(tiny_model, QUESTIONS, generate=True, samples="samples.jsonl").rows
    assert (row["text_agreement"], row["text_no_answer"], row["text_accuracy"]) == (0.5, 0.25, 0.5)
    assert [(each["text"], each["text_answer"]) for each in samples()] == [
        *zip(texts, [1, None, 2, 2], strict=True)
    ]


def test_nothing_is_computed_twice_even_after_an_interruption(tiny_model, monkeypatch):
    calls = []

    def counted(name):
        real = getattr(LocalScorer, name)

        def method(self, encoded, advance):
            calls.append((name, len(encoded.items)))
            if len(calls) == 9:
                raise KeyboardInterrupt
            return real(self, encoded, advance)

        monkeypatch.setattr(LocalScorer, name, method)

    options = {"rotate": True, "generate": True}
    whole = lab.evaluate(tiny_model, QUESTIONS, **options).rows[0]
    monkeypatch.setattr(LocalScorer, "questions_per_part", 1)
    counted("score"), counted("generate")
    lab.evaluate(tiny_model, QUESTIONS, out="run")
    with pytest.raises(KeyboardInterrupt):
        lab.evaluate(tiny_model, QUESTIONS, out="run", **options)
    resumed, again = (lab.evaluate(tiny_model, QUESTIONS, out="run", **options).rows[0] for _ in range(2))
    assert calls == [("score", 1)] * (4 + 6 + 1) + [("generate", 1)] * 4
    assert resumed == again
    assert (resumed["texts"], resumed["order_consistency"]) == (whole["texts"], whole["order_consistency"])


def test_a_study_checks_its_base_and_final_checkpoints(tiny_model):
    mine = recipe(tiny_model, eval={"tasks": [quiz()], "limit": 4, "checkpoint_limit": 2})
    checks = {"eval.rotate": True, "eval.generate": True}
    plain, checked = (lab.dry_run(mine, each, out="run").jobs[0] for each in ({}, checks))
    assert checked.questions == plain.questions * (3 + 1)
    rows = lab.study(mine, checks, out="run").rows
    assert {row["final"] for row in rows} == {True, False}
    assert all(("order_consistency" in row) == ("text_agreement" in row) == row["final"] for row in rows)
    assert lab.write_report("run").rows == rows
