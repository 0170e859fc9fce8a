"""A prompt file words every prompt: in scoring, in training, and in a calibrator's predictions."""

import json
from pathlib import Path

import numpy as np
import pytest
from parts import plain_scores, tiny_network
from scorers import trained
from user_files import quiz, recipe, write

import alignment_lab as lab
from alignment_lab.config.wording import Wording
from alignment_lab.questions.prompts import conversation, render
from alignment_lab.questions.question import Question

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]
FRENCH = 'header: Voici des questions.\nquestion: "Énoncé :"\nanswer: Réponse\nsystem: Sois bref {0}.\n'
FIRST = "Sois bref {0}.\n\nVoici des questions.\n\nÉnoncé : 0 + 1?\n(A) 1 m\n(B) 4 m\n(C) 7 m\nRéponse:"
QUESTION = Question("q", "Oui ?", ("oui", "non"), 0)


def test_french_questions_are_scored_with_no_english_around_them(tiny_model, byte_level, capsys):
    lab.evaluate(tiny_model, quiz(), out="run")
    results = lab.evaluate(tiny_model, "quiz.csv", prompt=write("fr.yaml", FRENCH), out="run")
    first = lab.Predictions.load(results.out / results.rows[0]["predictions"]).table.to_pylist()[0]
    assert first["prompt"] == FIRST
    assert first["letter_logprobs"] == pytest.approx(
        plain_scores(tiny_network(), byte_level, FIRST, 3)[1], abs=1e-4
    )
    assert "prompt wording of quiz: was" in capsys.readouterr().err


def test_a_recipes_prompt_words_its_training_its_scores_and_its_calibrators(tiny_model, capsys):
    mine = recipe(
        tiny_model,
        data={"task": quiz("train.csv", start=50)},
        eval={"tasks": [quiz(count=30)], "limit": None},
    )
    french = {"prompt": write("fr.yaml", FRENCH)}
    results = lab.study(mine, french, out="run")
    trained = json.loads(Path("run/data/seed-0/sft-choice.jsonl").read_text().splitlines()[0])["prompt"]
    scored = lab.Predictions.load(results.out / results.rows[-1]["predictions"]).table["prompt"][0].as_py()
    assert (scored, trained[:40]) == (FIRST, FIRST[:40])
    assert lab.show_examples(mine, french)[0].prompt == trained
    assert lab.generate_data(mine, french, out="data") == lab.generate_data(mine, french, out="data")

    calibrated = lab.calibrate_recipe(mine, french, out="run", methods="constant", draws=1)
    row, adapter = calibrated.rows[1], "run/adapters/sft-choice/seed-0/step-0002"
    asked = lab.Predictions.load(calibrated.out / row["predictions"]).to_pandas()[["question", "options"]]
    answers = lab.predict(tiny_model, calibrated.out / row["calibrator"], asked, adapter=adapter)
    assert np.mean([each["confidence"] for each in answers]) == pytest.approx(row["confidence"], abs=1e-5)

    for prompt in ("fr.yaml", None):
        lab.evaluate(tiny_model, "quiz.csv", adapter=adapter, prompt=prompt, limit=2)
        assert ("trained on prompts in other words" in capsys.readouterr().err) == (prompt is None)

    write("fr.yaml", FRENCH.replace("Réponse", "Solution"))
    with pytest.raises(lab.LabError, match="prompt wording: was"):
        lab.study(mine, french | {"seeds": 1}, out="run")


@pytest.mark.parametrize("shots", [0, 1])
def test_results_in_other_words_are_paired_only_by_force(shots, tiny_model):
    adapter = Path("tuned")
    trained(tiny_network()).save_pretrained(adapter)
    lab.evaluate(tiny_model, "general_knowledge", limit=8, shots=shots, out="english")
    french = write("fr.yaml", FRENCH)
    lab.evaluate(tiny_model, "general_knowledge", limit=8, adapter=adapter, prompt=french, out="french")
    refused, forced = (lab.compare(["english", "french"], force=force) for force in (False, True))
    assert (len(refused.rows), len(forced.rows)) == (0, 1)


def test_the_header_names_the_topic_only_where_there_is_one():
    wording = Wording(header="Sur {topic} :", header_without_topic="")
    assert conversation(QUESTION, topic="le vin", wording=wording)[0]["content"].startswith(
        "Sur le vin :\n\nQuestion:"
    )
    assert conversation(QUESTION, wording=wording)[0]["content"].startswith("Question:")
    with pytest.raises(lab.LabError, match="Add header_without_topic"):
        conversation(QUESTION, wording=Wording(header="Sur {topic} :"))


def test_a_system_prompt_is_a_turn_of_its_own_and_is_never_dropped_silently(byte_level, monkeypatch):
    turns = conversation(QUESTION, wording=Wording(system="Sois bref."))
    assert render(turns, "chat", byte_level).startswith(
        "<|im_start|>system\nSois bref.<|im_end|>\n<|im_start|>user"
    )
    without_system = byte_level.chat_template.replace("in messages", "in messages if m.role != 'system'")
    monkeypatch.setattr(byte_level, "chat_template", without_system)
    with pytest.raises(lab.LabError, match="drops system prompts"):
        render(turns, "chat", byte_level)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("anwser: Antwort", "Did you mean 'answer'"),
        ("question: ' '", "question is"),
        ("header: Sur {subject}.", "Only {topic} in header is filled in"),
        ("system: Tu connais {topic}.", "system has {topic}"),
        ("header_without_topic: Voici.", "keep the English header"),
        ("Answer briefly.", "holds no settings"),
    ],
)
def test_a_mistake_in_a_prompt_file_is_named(text, message):
    with pytest.raises(lab.LabError, match=message):
        lab.evaluate("no/model", "general_knowledge", prompt=write("prompt.yaml", text))
