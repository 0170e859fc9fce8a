"""Files in the layouts of well-known data sets, with made-up questions, read as a user's own."""

import json
from collections import Counter

import pytest

from alignment_lab.errors import LabError
from alignment_lab.questions.tasks import read_questions


@pytest.fixture
def read(tmp_path):
    def read(*records, **options):
        path = tmp_path / "exam.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return read_questions(path, **options)

    return read


@pytest.fixture
def read_csv(tmp_path):
    def read_csv(text, **options):
        (tmp_path / "exam.csv").write_text(text)
        return read_questions(tmp_path / "exam.csv", **options)

    return read_csv


def asking(options, answer="B", question="Which?"):
    return {"question": question, "choices": options, "answer": answer}


FLOATS = asking(["anvil", "cork"], question="Which floats?")
LABELLED = [{"label": "A", "text": "anvil", "para": ""}, {"label": "B", "text": "cork", "para": ""}]


@pytest.mark.parametrize("name", ["article", "Paragraph", "story", "flores_passage", "premise", "text"])
def test_a_passage_is_read_under_its_usual_names(read, name):
    assert read(FLOATS | {name: "A pond."})[0].text == "A pond.\nWhich floats?"
    assert read(FLOATS | {name: "A pond."}, columns={"passage": ""})[0].text == "Which floats?"


@pytest.mark.parametrize("extra", [{"text": "Which floats? Answer: cork"}, {"support": "Cork floats."}])
def test_a_column_that_gives_the_answer_away_is_not_a_passage(read, extra):
    assert read(FLOATS | extra)[0].text == "Which floats?"


def test_the_usual_name_outranks_another_name(read):
    assert (
        read(FLOATS | {"context": "A pond.", "article": "7", "label": "A", "input": ""})[0]
        == read(FLOATS | {"passage": "A pond."})[0]
    )


@pytest.mark.parametrize(
    "record",
    [
        {"question": {"stem": "Which floats?", "choices": LABELLED}, "answerKey": "B"},
        {"question_stem": "Which floats?", "choices": LABELLED, "answerKey": "B"},
        {
            "question": "Which floats?",
            "options": {"A": "anvil", "B": "cork"},
            "answer": "cork",
            "answer_idx": "B",
        },
        asking([{"key": "A", "value": "anvil"}, {"key": "B", "value": "cork"}], question="Which floats?"),
        {
            "question": "Which floats?",
            "options": ["A)anvil", "B)cork"],
            "rationale": "Light.",
            "correct": "B",
        },
    ],
    ids=["AI2", "OpenBookQA on the hub", "MedQA", "MedQA on the hub", "AQuA"],
)
def test_layouts_give_the_same_question(read, record):
    assert read(record) == read(FLOATS)


def test_questions_with_no_options_that_are_answered_yes_or_no(read, read_csv):
    rows = [{"question": "Is it cold?", "passage": "Ice.", "answer": each} for each in (True, False)]
    assert [(each.options, each.answer) for each in read(*rows)] == [(("True", "False"), i) for i in (0, 1)]
    assert read_csv("question,answer\nHot?,no\n")[0].options == ("Yes", "No")
    with pytest.raises(LabError, match="row 2: no columns 'A'"):
        read_csv("question,answer\nHot?,1\n")


@pytest.mark.parametrize("style", ["{})", "({}) ", "[{}]", "{}: ", "{}. ", "{}.", "{} - "])
@pytest.mark.parametrize("letters", ["AB", "ab"])
def test_a_lettered_file_loses_its_letters(read, style, letters):
    rows = [("Lincoln", "Franklin"), ("six", "eight")]
    lettered = [[style.format(x) + text for x, text in zip(letters, row, strict=True)] for row in rows]
    questions = read(asking(lettered[0]), asking(lettered[1], answer=lettered[1][0]))
    assert [(each.options, each.answer) for each in questions] == [(rows[0], 1), (rows[1], 0)]


@pytest.mark.parametrize(
    ("options", "stripped"),
    [
        (["A) x", "B) y"], ("x", "y")),
        (["A. 19", "B. 20"], ("19", "20")),
        (["A. Yes", "B. No"], ("Yes", "No")),
    ],
)
def test_one_row_loses_letters_that_can_only_be_labels(read, options, stripped):
    assert read(asking(options))[0].options == stripped


@pytest.mark.parametrize(
    "options",
    [
        ["A. Lincoln", "B. Franklin"],
        ["B. Franklin", "A. Lincoln"],
        ["A. thaliana", "B. subtilis", "C. elegans", "D. melanogaster", "E. coli"],
        ["E. coli", "S. aureus"],
        ["A) x", "y"],
        ["(A)", "(B)"],
        ["A - B", "B - C"],
        ["(a) only", "(b) only"],
    ],
)
def test_initials_and_references_are_not_labels(read, options):
    row = asking(options, question="Given (a) and (b), which?")
    assert read(row)[0].options == tuple(options)
    assert read(row, FLOATS)[0].options == tuple(options)


def test_labels_out_of_order_are_refused(read):
    with pytest.raises(LabError, match="letters B, A in that order"):
        read(asking(["B) x", "A) y"]))


@pytest.mark.parametrize(
    "options", [["Yes", "No"], ["TRUE", "FALSE"], ["yes.", "no.", "maybe"], ["A) Y", "B) N"]]
)
def test_one_and_zero_beside_yes_and_no_need_the_answer_base(read, options):
    rows = [asking(options, 1), asking(options, 0)]
    with pytest.raises(LabError, match=r"line 1: the answer 1 could mean .*--answer-base 0"):
        read(*rows)
    assert [each.answer for each in read(*rows, answer_base=0)] == [1, 0]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(["No", "Yes"], 1), (["false", "true"], 0)], [1, 0]),
        ([(["Yes", "No"], 1), (["Yes", "No"], 2)], [0, 1]),
        ([(["Yes", "No"], 0), (["x", "y", "z"], 2)], [0, 2]),
        ([(["Yes", "No"], True), (["Yes", "No"], "false")], [0, 1]),
    ],
)
def test_answers_beside_yes_and_no_that_have_one_reading(read, rows, expected):
    assert [each.answer for each in read(*(asking(*row) for row in rows))] == expected


def test_yes_and_no_in_both_orders_are_still_ambiguous(read):
    with pytest.raises(LabError, match="line 2: the answer 0 could mean 'No'"):
        read(asking(["No", "Yes"], 1), asking(["Yes", "No"], 0))


RIGHT_FIRST = {
    "GPQA": lambda r, w: {"Correct Answer": r} | {f"Incorrect Answer {i}": x for i, x in enumerate(w, 1)},
    "SciQ": lambda r, w: {"distractor3": w[2], "distractor1": w[0], "distractor2": w[1], "correct_answer": r},
    "short names": lambda r, w: {
        "Right": r,
        "Wrong 1": w[0],
        "Wrong 2": "",
        "Wrong 3": w[1],
        "Wrong 4": w[2],
    },
    "a list": lambda r, w: {"correct_answer": r, "incorrect_answers": w},
    "joined": lambda r, w: {"answer": r, "distractors": "; ".join(w)},
    "BIG-bench": lambda r, w: {"target_scores": {r: 1} | dict.fromkeys(w, 0)},
    "true and false": lambda r, w: {"choices": {r: True} | dict.fromkeys(w, False)},
    "TruthfulQA": lambda r, w: {"mc1_targets": {"choices": [r, *w], "labels": [1, 0, 0, 0]}},
}


def doubling(layout):
    return [
        {"question": f"Twice {i}?"} | layout(f"{2 * i} m", [f"{2 * i + odd} m" for odd in (1, 3, 5)])
        for i in range(100)
    ]


@pytest.mark.parametrize("name", RIGHT_FIRST)
def test_options_that_say_which_is_right_are_shuffled(read, name):
    rows = doubling(RIGHT_FIRST[name])
    questions = read(*rows)
    assert [each.options[each.answer] for each in questions] == [f"{2 * i} m" for i in range(100)]
    assert all(Counter(each.answer for each in questions)[position] > 12 for position in range(4))
    assert questions == read(*doubling(RIGHT_FIRST["GPQA"]))
    unlabelled = read(*rows[::-1], labelled=False)[::-1]
    assert [(each.options, each.answer) for each in unlabelled] == [(each.options, -1) for each in questions]


@pytest.mark.parametrize("labelled", [True, False])
def test_an_option_column_that_is_mapped_as_the_answer_is_shuffled(read, labelled):
    rows = doubling(lambda r, w: dict(zip("wxyz", [r, *w], strict=True)))
    mapped = read(*rows, columns={"choices": "w,x,y,z", "answer": "w"}, labelled=labelled)
    assert mapped == read(*doubling(RIGHT_FIRST["GPQA"]), labelled=labelled)


def test_a_right_answer_that_looks_like_a_letter_or_number_is_text(read):
    rows = [{"question": "Group?", "right": "A", "wrong": "O"}, {"question": "Sum?", "right": 1, "wrong": 0}]
    assert [each.options[each.answer] for each in read(*rows, answer_base=0)] == ["A", "1"]


def test_truthfulqas_csv_gives_its_best_pair(read_csv):
    header = "Question,Best Answer,Best Incorrect Answer,Correct Answers,Incorrect Answers\n"
    (question,) = read_csv(header + "Which floats?,cork,anvil,cork; wood,anvil; brick; coin\n")
    assert (sorted(question.options), question.options[question.answer]) == (["anvil", "cork"], "cork")


def test_scored_letters_keep_their_own_place(read):
    questions = read(*({"input": f"{i}: A or B?", "target_scores": {"B": 1, "A": 0}} for i in range(9)))
    assert {(each.options, each.answer) for each in questions} == {(("A", "B"), 1)}


def test_numbers_under_letters_are_options_and_not_scores(read):
    assert read(asking({"A": 1, "B": 0}))[0].options == ("1", "0")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"target_scores": {"x": 1, "y": 1}}, "exactly one option"),
        ({"target_scores": {"x": 1, "y": 0.5}}, "exactly one option"),
        ({"target_scores": {"x": "good", "y": 0}}, "a score of 0 or 1"),
        ({"target_scores": {"cork": 1, "anvil": 0}, "answer": "anvil"}, "not the option that is marked"),
        ({"right": "", "wrong 1": "x", "wrong 2": "y"}, "the right answer is empty"),
        ({"wrong 1": "x", "wrong 2": "y"}, "--column answer=NAME"),
    ],
)
def test_unclear_right_answers_are_refused(read, cells, message):
    with pytest.raises(LabError, match=f"line 1: .*{message}"):
        read({"question": "Which?"} | cells)


def test_mmlus_csv_needs_no_header_even_where_a_row_looks_like_one(read_csv):
    questions = read_csv("Which floats?,anvil,cork,brick,coin,B\nWhich holds leaves?,stem,root,seed,hair,A\n")
    assert [(each.options[0], each.answer) for each in questions] == [("anvil", 1), ("stem", 0)]


@pytest.mark.parametrize("first", ["17", "art history"])
def test_other_tables_of_six_columns_need_a_header(read_csv, first):
    with pytest.raises(LabError, match="Give the columns a header"):
        read_csv(f"{first},Which floats?,anvil,cork,brick,B\n")
