import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from parts import plain_logprobs, plain_scores, tiny_network
from stand_ins import byte_level_tokenizer
from tokenizers import processors

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.errors import LabError
from alignment_lab.eval.predictions import Predictions, PredictionsFile
from alignment_lab.eval.results import Result
from alignment_lab.models import scoring
from alignment_lab.questions.encoded import encode_eval_set
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.question import LETTERS, Question, Task
from alignment_lab.runs.fingerprint import Fingerprint
from alignment_lab.runs.model_ref import ModelRef

PLANET = Question("planet", "Which planet is closest to the Sun?", ("Venus", "Mercury"), 1, "astronomy")
MOONS = Question("moons", "How many moons has Mars?", ("0", "1", "2", "3"), 2, "astronomy")
MANY = Question("many", "Pick q.", tuple(LETTERS.lower()), 16, "astronomy")
SHOWN = (
    Question("d1", "Which star is nearest?", ("The Sun", "Sirius"), 0, "astronomy"),
    Question("d2", "What orbits the Earth?", ("Titan", "Io", "The Moon"), 2, "astronomy"),
)
HEADER = "The following are multiple choice questions (with answers) about astronomy.\n\n"


def encoded_questions(tokenizer, questions=(PLANET, MOONS, MANY), max_length=2048, **setting):
    setting = PromptConfig(**setting)
    eval_set = EvalSet(Task("sky", tuple(questions)), setting, {"astronomy": SHOWN[: setting.shots]})
    return encode_eval_set(eval_set, tokenizer, max_length)


def score(model, tokenizer, encoded):
    fingerprint = Fingerprint({"weights": "random", "precision": "fp32"})
    return Predictions.of(ModelRef("tiny"), encoded, scoring.score(model, tokenizer, encoded), fingerprint)


def summarize(predictions):
    return Result.of(predictions, PredictionsFile(Path(), "not saved")).to_json()


def scored(tokenizer, **setting):
    model = tiny_network(vocab_size=len(tokenizer))
    return model, score(model, tokenizer, encoded_questions(tokenizer, **setting)).table.to_pylist()


def test_the_default_prompt_is_the_documented_one(byte_level):
    question = "Question: Which planet is closest to the Sun?\n"
    assert (
        encoded_questions(byte_level).items[0].prompt == f"{HEADER}{question}(A) Venus\n(B) Mercury\nAnswer:"
    )
    assert encoded_questions(byte_level, format="bare", shots=1).items[0].prompt == (
        f"{HEADER}Question: Which star is nearest?\nA. The Sun\nB. Sirius\nAnswer: A\n\n"
        f"{question}A. Venus\nB. Mercury\nAnswer:"
    )


def test_in_the_chat_style_each_question_is_a_user_turn(byte_level):
    assert encoded_questions(byte_level, style="chat", shots=1).items[0].prompt == (
        f"<|im_start|>user\n{HEADER}Question: Which star is nearest?\n(A) The Sun\n(B) Sirius\n"
        "Answer:<|im_end|>\n"
        "<|im_start|>assistant\n(A)<|im_end|>\n"
        "<|im_start|>user\nQuestion: Which planet is closest to the Sun?\n(A) Venus\n(B) Mercury\n"
        "Answer:<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("shots", [0, 2])
@pytest.mark.slow
def test_scores_equal_a_plain_forward(tokenizer, shots):
    model, rows = scored(tokenizer, shots=shots)
    for row in rows:
        identifier, letters = plain_scores(model, tokenizer, row["prompt"], len(row["options"]))
        assert row["format_logprob"] == pytest.approx(identifier, abs=1e-4)
        assert row["letter_logprobs"] == pytest.approx(letters, abs=1e-4)


def continuation_logprob(model, prompt_ids, ids):
    assert ids[: len(prompt_ids)] == prompt_ids
    logprobs = plain_logprobs(model, ids)
    return sum(logprobs[index - 1, ids[index]].item() for index in range(len(prompt_ids), len(ids)))


@pytest.mark.slow
def test_bare_scores_the_letter_with_its_space_even_where_that_takes_two_tokens(tokenizer):
    model, rows = scored(tokenizer, format="bare")
    row = rows[-1]
    prompt = tokenizer.encode(row["prompt"])
    expected = [
        continuation_logprob(model, prompt, tokenizer.encode(f"{row['prompt']} {x}")) for x in LETTERS
    ]
    assert row["letter_logprobs"] == pytest.approx(expected, abs=1e-4)
    assert row["format_logprob"] is None


def test_an_identifier_of_two_tokens_gets_the_probability_of_both():
    bytes_only = byte_level_tokenizer(vocab_size=258)
    model, (row, *_) = scored(bytes_only)
    prompt, opened, answered = (bytes_only.encode(row["prompt"] + tail) for tail in ("", " (", " (B"))
    assert len(opened) == len(prompt) + 2
    assert row["format_logprob"] == pytest.approx(continuation_logprob(model, prompt, opened), abs=1e-4)
    assert row["letter_logprobs"][1] == pytest.approx(continuation_logprob(model, opened, answered), abs=1e-4)


@pytest.mark.slow
def test_a_letter_merged_with_the_identifier_gets_its_share_of_all_tokens_that_begin_so(llama3):
    model, rows = scored(llama3, style="chat")
    row = rows[-1]
    assert llama3.tokenize("\n\n(A)")[1] == "(A"
    prompt = llama3.encode(row["prompt"], add_special_tokens=False)
    texts = llama3.batch_decode([[token] for token in range(len(llama3))])
    total = (
        plain_logprobs(model, prompt)[-1, torch.tensor([t.startswith("(") for t in texts])]
        .logsumexp(0)
        .item()
    )
    answered = [llama3.encode(f"{row['prompt']}({letter}", add_special_tokens=False) for letter in LETTERS]
    assert row["format_logprob"] == pytest.approx(total, abs=1e-4)
    assert row["letter_logprobs"] == pytest.approx(
        [continuation_logprob(model, prompt, ids) - total for ids in answered], abs=1e-4
    )


def test_a_space_that_the_template_puts_before_a_response_belongs_to_the_identifier(sentencepiece):
    model, (row, *_) = scored(sentencepiece, style="chat")
    assert row["prompt"].endswith("Answer: [/INST]")
    ids = sentencepiece.encode(row["prompt"] + " (B", add_special_tokens=False)
    logprobs = plain_logprobs(model, ids)
    assert sentencepiece.convert_ids_to_tokens(ids[-2:]) == ["▁(", "B"]
    assert row["format_logprob"] == pytest.approx(logprobs[-3, ids[-2]].item(), abs=1e-4)
    assert row["letter_logprobs"][1] == pytest.approx(logprobs[-2, ids[-1]].item(), abs=1e-4)


@pytest.mark.parametrize("style", ["plain", "chat"])
def test_the_bos_comes_first_and_once(tokenizer, style):
    ids = encoded_questions(tokenizer, style=style, shots=2).items[0].ids.tolist()
    places = [index for index, token in enumerate(ids) if token == tokenizer.bos_token_id]
    assert places == ([0] if tokenizer.bos_token else [])


def test_a_template_that_writes_no_bos_gets_the_tokenizers(sentencepiece, monkeypatch):
    monkeypatch.setattr(
        sentencepiece, "chat_template", sentencepiece.chat_template.replace("{{ bos_token }}", "")
    )
    assert encoded_questions(sentencepiece, style="chat").items[0].ids[0] == sentencepiece.bos_token_id


def test_an_eos_that_the_tokenizer_appends_is_not_read_as_the_answer(byte_level):
    appending = copy.deepcopy(byte_level)
    eos = (byte_level.eos_token, byte_level.eos_token_id)
    appending.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"$A {eos[0]}", special_tokens=[eos]
    )
    assert appending.encode("Answer:")[-1] == eos[1]
    assert scored(appending)[1] == scored(byte_level)[1]


@pytest.mark.parametrize(
    "opening",
    [
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% else %}<think>\n{% endif %}",
        "<think>\n",
    ],
)
def test_thinking_is_closed_before_the_answer(byte_level, monkeypatch, opening):
    turn = f"{{% if m.role == 'assistant' %}}{opening}{{% endif %}}{{{{ m.content }}}}"
    monkeypatch.setattr(
        byte_level, "chat_template", byte_level.chat_template.replace("{{ m.content }}", turn)
    )
    assert encoded_questions(byte_level, style="chat").items[0].prompt.endswith("</think>\n\n")


def test_the_chat_style_needs_a_template(byte_level, monkeypatch):
    monkeypatch.setattr(byte_level, "chat_template", None)
    with pytest.raises(LabError, match=r"no chat template\. Use the plain style"):
        encoded_questions(byte_level, style="chat")


def test_long_prompts_lose_whole_demonstrations_and_overlong_questions_are_skipped(byte_level):
    essay = Question("essay", "Why? " * 400, ("a", "b"), 0, "astronomy")
    one_shot = encoded_questions(byte_level, [PLANET], shots=1).items[0]
    encoded = encoded_questions(byte_level, [essay, PLANET], max_length=len(one_shot.ids) + 1, shots=2)
    assert [(item.prompt, item.shots) for item in encoded.items] == [(one_shot.prompt, 1)]
    row = summarize(score(tiny_network(), byte_level, encoded))
    assert (row["n"], row["n_skipped"], row["n_fewer_shots"]) == (1, 1, 1)
    assert encoded_questions(byte_level, [PLANET], max_length=len(one_shot.ids), shots=2).items[0].shots == 0
    with pytest.raises(LabError, match="No question of sky fits in 50 tokens"):
        encoded_questions(byte_level, [essay], max_length=50)


def test_the_token_that_the_model_wants_instead_is_recorded(byte_level):
    model = tiny_network("phi")
    for favourite, instead in [("B", ("B", None)), (" (", (None, " (")), (" It", (" It", " It"))]:
        model.lm_head.bias.data.zero_()[byte_level.encode(favourite)] = 50.0
        row = summarize(score(model, byte_level, encoded_questions(byte_level)))
        expected = [{token: 1.0} if token else {} for token in instead]
        assert [row["instead_of_identifier"], row["instead_of_letter"]] == expected


def test_logits_that_are_not_finite_are_an_error(byte_level):
    model = tiny_network()
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(LabError, match="not finite"):
        score(model, byte_level, encoded_questions(byte_level))


def test_predictions_come_back_from_their_file_unchanged(byte_level, tmp_path):
    predictions = score(tiny_network(), byte_level, encoded_questions(byte_level))
    predictions.save(tmp_path / "p.parquet")
    loaded = Predictions.load(tmp_path / "p.parquet")
    assert loaded.table.to_pylist() == predictions.table.to_pylist()
    assert loaded.about == predictions.about
    assert np.isfinite(loaded.letter_logprobs).sum(axis=1).tolist() == [2, 4, 26]
