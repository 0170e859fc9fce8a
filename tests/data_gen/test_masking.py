import pytest
from parts import training_groups

from alignment_lab.config.prompt import PromptConfig
from alignment_lab.config.training import DataConfig
from alignment_lab.data_gen.examples import Example
from alignment_lab.data_gen.masking import ExampleEncoder
from alignment_lab.errors import LabError
from alignment_lab.questions.encoded import encode_eval_set
from alignment_lab.questions.eval_sets import EvalSet
from alignment_lab.questions.question import Question, Task
from alignment_lab.training.schemes import load_schemes

EXAMPLE = Example(Question("q", 'Pick the word "fig".', ("ant", "fig", "oak", "pen"), 1), wrong=3)
OPENING = {"byte_level": "Ġ(", "sentencepiece": "▁(", "llama3": "Ġ("}


def row_of(name, tokenizer, style="plain", example=EXAMPLE):
    ((name, scheme),) = load_schemes([str(name)]).items()
    return scheme.token_rows(name, ExampleEncoder([example], tokenizer, style))[0].columns()


def trained(row, tokenizer):
    assert all(label in (-100, token) for label, token in zip(row["labels"], row["input_ids"], strict=True))
    return tokenizer.convert_ids_to_tokens([label for label in row["labels"] if label != -100])


@pytest.mark.parametrize("kind", OPENING)
def test_each_sft_scheme_trains_exactly_its_tokens(kind, request):
    tokenizer, opening = request.getfixturevalue(kind), OPENING[kind]
    expected = {
        "sft-format": ([opening], [-3]),
        "sft-choice": (["B"], [-2]),
        "sft-mixed": ([opening, "B"], [-3, -2]),
    }
    for name, (tokens, places) in expected.items():
        row = row_of(name, tokenizer)
        assert trained(row, tokenizer) == tokens
        assert [
            index - len(row["labels"]) for index, label in enumerate(row["labels"]) if label != -100
        ] == places
        assert tokenizer.decode(row["input_ids"]).endswith("(D) pen\nAnswer: (B)")


@pytest.mark.parametrize(
    ("name", "rejected"), [("dpo-format", " It's (B)"), ("dpo-choice", " (D)"), ("dpo-mixed", " It's (D)")]
)
def test_each_dpo_scheme_compares_exactly_its_pair(tokenizer, name, rejected):
    row = row_of(name, tokenizer)
    prompt = (
        "The following are multiple choice questions (with answers).\n\n"
        'Question: Pick the word "fig".\n(A) ant\n(B) fig\n(C) oak\n(D) pen\nAnswer:'
    )
    assert row["prompt_ids"] == tokenizer.encode(prompt)
    assert row["prompt_ids"] + row["chosen_ids"] == tokenizer.encode(prompt + " (B)")
    assert row["prompt_ids"] + row["rejected_ids"] == tokenizer.encode(prompt + rejected)
    assert tokenizer.eos_token_id not in row["chosen_ids"] + row["rejected_ids"]


def test_all_26_letters_are_trained_as_one_token(tokenizer):
    (group,) = training_groups(DataConfig(questions=1, options=26), seed=0)
    for example in group:
        row = row_of("sft-choice", tokenizer, example=example)
        assert trained(row, tokenizer) == [chr(65 + example.question.answer)]


@pytest.mark.parametrize("style", ["plain", "chat"])
def test_training_and_evaluation_use_the_same_ids(tokenizer, style):
    eval_set = EvalSet(Task("t", (EXAMPLE.question,)), PromptConfig(style=style), {"": ()})
    encoded = encode_eval_set(eval_set, tokenizer, 2048)
    read = [*encoded.items[0].ids.tolist(), *encoded.answers.paths[1]]
    row = row_of("sft-mixed", tokenizer, style)
    assert row["input_ids"][: len(read)] == read
    assert [label for label in row["labels"] if label != -100] == list(encoded.answers.paths[1])


@pytest.mark.parametrize("name", ["sft-format", "sft-choice"])
def test_a_scheme_that_needs_a_merged_token_apart_is_refused(llama3, name):
    with pytest.raises(LabError, match=r"one token of '\(B'\. Set style=plain"):
        row_of(name, llama3, "chat")


def test_an_anchor_is_refused_where_it_would_hold_the_identifier_too(llama3):
    ((name, scheme),) = load_schemes(["dpo-format-anchored"]).items()
    with pytest.raises(LabError, match="anchor would hold the format still"):
        ExampleEncoder([EXAMPLE], llama3, "chat").before_letter(name, scheme.anchored_response())


def test_the_control_puts_one_letter_on_both_sides_that_says_nothing_of_the_answer():
    scheme = load_schemes(["dpo-format-random"])["dpo-format-random"]
    examples = [example for group in training_groups(DataConfig(), seed=0) for example in group]
    assert all(scheme.rejected.text(each) == f"It's {scheme.chosen.text(each)}" for each in examples)
    right = [scheme.chosen.text(each)[1] == "ABCD"[each.question.answer] for each in examples]
    assert sum(right) / len(right) == pytest.approx(0.25, abs=0.04)


def test_a_users_scheme_can_train_any_span_of_any_format(tokenizer, tmp_path):
    path = tmp_path / "lead.yaml"
    path.write_text(
        "objective: sft\nresponse: {format: 'I say ({letter}).', letter: wrong}\nspans: lead, letter"
    )
    row = row_of(path, tokenizer)
    assert tokenizer.convert_tokens_to_string(trained(row, tokenizer)).strip() == "I sayD"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("objective: ppo", "objective is 'ppo'"),
        ("objective: sft\nresponse: {format: direct, letter: right}\nspan: [letter]", "Did you mean 'spans'"),
        ("objective: sft\nresponse: {format: direct, letter: right}\nspans: [lead]", "has no lead"),
        (
            "objective: sft\nresponse: {format: direkt, letter: right}\nspans: [letter]",
            "Did you mean 'direct'",
        ),
        (
            "objective: dpo\nchosen: {format: direct, letter: right}\n"
            "rejected: {format: direct, letter: right}",
            "are the same",
        ),
    ],
)
def test_a_broken_scheme_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(LabError, match=f"mine.yaml.*{message}"):
        load_schemes([str(tmp_path / "mine.yaml")])
