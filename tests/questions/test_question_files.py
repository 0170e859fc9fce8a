"""A user's file gives the same questions however it was saved, or an error that says why not."""

import csv
import datetime
import gzip
import io
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from alignment_lab.errors import LabError
from alignment_lab.questions import contents
from alignment_lab.questions.question import Question
from alignment_lab.questions.tasks import read_questions

CLEAN = [
    Question("1", "Which city, of these,\nis on the Seine?", ("Zürich", "Paris", "None", "NA"), 1),
    Question("2", '"Bond" has which number?', ("007", "1.50", "null"), 0),
    Question("3", "Is ice cold; yes | no?", ("No", "Yes"), 1),
]
TABLE = [["question", *"ABCD", "answer"]] + [
    [each.text, *each.options, *[""] * (4 - len(each.options)), "ABCD"[each.answer]] for each in CLEAN
]
RECORDS = [{"question": each.text, "choices": list(each.options), "answer": each.answer} for each in CLEAN]


def delimited(rows, separator=",", **style):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, **{"lineterminator": "\n"} | style).writerows(rows)
    return out.getvalue()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def read(tmp_path):
    def read(content, name="exam.csv", **options):
        path = tmp_path / name
        if isinstance(content, openpyxl.Workbook):
            content.save(path := tmp_path / "exam.xlsx")
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_questions(path, **options)

    return read


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def keyed(*rows):
    """A CSV from rows such as ('red green', 'B')."""
    padded = [["Which?", *(options.split() + [""] * 4)[:4], answer] for options, answer in rows]
    return delimited([TABLE[0], *padded])


SAVED = {
    "plain.csv": delimited(TABLE),
    "semicolons.csv": delimited(TABLE, ";"),
    "pipes.txt": delimited(TABLE, "|"),
    "tabs.TSV": delimited(TABLE, "\t"),
    "separator-line.csv": "sep=;\n" + delimited(TABLE, ";"),
    "windows.csv": delimited(TABLE).replace("\n", "\r\n").encode("utf-8-sig"),
    "mac-line-ends.csv": delimited(TABLE).replace("\n", "\r"),
    "unicode-text.txt": delimited(TABLE, "\t").encode("utf-16"),
    "title.csv": delimited([["Question, answer"], [], *TABLE]),
    "empty-rows.csv": delimited([*TABLE[:2], [""] * 6, [], *TABLE[2:], [" "]]),
    "pasted.csv": delimited([[cell.replace(" ", "\xa0") for cell in row] for row in TABLE]),
    "spaces.csv": delimited([[f" {cell}\xa0" for cell in row] for row in TABLE]),
    "header-twice.csv": delimited([*TABLE[:2], TABLE[0], *TABLE[2:]]),
    "names.csv": delimited([["QUESTION", *(f"Option {x}" for x in "abcd"), "Correct Answer"], *TABLE[1:]]),
    "reversed.csv": delimited([row[::-1] for row in TABLE]),
    "index.csv": delimited([[index or "", *row] for index, row in enumerate(TABLE)]),
    "packed.csv.gz": gzip.compress(delimited(TABLE).encode()),
    "python-lists.csv": delimited([RECORDS[0], *(record.values() for record in RECORDS)]),
    "numpy-lists.csv": delimited(
        [RECORDS[0], *([q.text, f"[{' '.join(map(repr, q.options))}]", q.answer] for q in CLEAN)]
    ),
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"title": "Exam", "questions": RECORDS}),
    "pandas.json": json.dumps({key: dict(enumerate(each[key] for each in RECORDS)) for key in RECORDS[0]}),
    "lines.jsonl": lines(RECORDS) + "\n",
    "lines.json": lines(RECORDS).encode("utf-16"),
    "columns.jsonl": lines(
        {key: cell for key, cell in zip(TABLE[0], row, strict=True) if cell} for row in TABLE[1:]
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_ways_of_saving_give_the_clean_questions(read, name):
    assert read(SAVED[name], name) == CLEAN


def test_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "exam.parquet")
    assert read_questions(tmp_path / "exam.parquet") == CLEAN


def test_workbook_with_title_notes_and_a_cover_sheet(read):
    book = workbook([["Exam"], [], *TABLE[:-1], [*TABLE[-1], None, "check this"]])
    book.create_sheet("Cover", 0).append(["Read me"])
    assert read(book) == CLEAN


@pytest.mark.parametrize(
    ("value", "style", "shown"),
    [
        (3.0, "General", "3"),
        (0.1 + 0.2, "General", "0.3"),
        (0.07, "0%", "7%"),
        (0.125, "0.0%", "12.5%"),
        (7, "000", "007"),
        (-1.5, "0.00", "-1.50"),
        (1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "$1,234.50"),
        (5, "#,##0\\ [$€-407]", "5 €"),
        (datetime.date(1989, 11, 9), "yyyy-mm-dd", "1989-11-09"),
    ],
)
def test_workbook_numbers_read_as_shown(read, value, style, shown):
    book = workbook([["question", "A", "B", "answer"], ["How much?", value, "other", "B"]])
    book.active["B2"].number_format = style
    assert read(book)[0].options == (shown, "other")


@pytest.mark.parametrize(
    ("value", "style"), [(datetime.date(2024, 1, 2), "d-mmm"), (0.5, "# ?/?"), ("=1+1", "General")]
)
def test_workbook_cell_of_unknown_text_is_refused_only_where_used(read, value, style):
    book = workbook([["question", "A", "B", "C", "answer"], ["How much?", "x", "y", value, "B"]])
    book.active["D2"].number_format = style
    with pytest.raises(LabError, match=r"row 2: cell D2 .* Text"):
        read(book)
    book.active["D1"] = "notes"
    assert read(book)[0].options == ("x", "y")


def test_workbook_formula_gives_its_stored_result(read):
    saved, computed = io.BytesIO(), io.BytesIO()
    workbook([["question", "A", "B", "answer"], ["How much?", "=1+1", "=2+1", "B"]]).save(saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(computed, "w") as target:
        for name in source.namelist():
            content = source.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
            target.writestr(
                name, content.replace(b"<v></v>", b"<v>2</v>", 1).replace(b"<v></v>", b"<v>3</v>")
            )
    assert read(computed.getvalue(), "exam.xlsx")[0].options == ("2", "3")


def test_two_sheets_of_questions_are_refused(read):
    book = workbook(TABLE)
    book.copy_worksheet(book.active)
    with pytest.raises(LabError, match="all hold questions"):
        read(book)


@pytest.mark.parametrize(
    ("text", "codec", "encoding"),
    [
        ("Café?", "cp1252", "windows-1252"),
        ("İzmir nerede?", "cp1254", "windows-1254"),
        ("Kde je Plzeň?", "cp1250", "cp1250"),
        ("東京はどこ", "shift_jis", "Shift_JIS"),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_that_is_not_utf8_needs_its_encoding(read, text, codec, encoding, line_end):
    content = f"question,A,B,answer\nFirst?,x,y,A\n{text},x,y,B\n".replace("\n", line_end).encode(codec)
    with pytest.raises(LabError, match=r"exam\.csv, line 3: .*--encoding windows-1252"):
        read(content)
    assert read(content, encoding=encoding)[1].text == text


def test_one_stray_byte_in_utf8_is_refused_with_its_line(read):
    with pytest.raises(LabError, match="line 3: the byte 0x92"):
        read("question,A,B,answer\nCafé?,x,y,A\n".encode("utf-8-sig") + b"It\x92s?,x,y,A\n")


def test_a_byte_order_mark_outranks_the_encoding_option(read):
    assert read(SAVED["windows.csv"], encoding="windows-1252") == CLEAN


@pytest.mark.parametrize("encoding", ["klingon", "", "\ud83d"])
def test_an_unknown_encoding_is_refused(read, encoding):
    with pytest.raises(LabError, match="not a known encoding"):
        read(SAVED["plain.csv"], encoding=encoding)


@pytest.mark.parametrize("cut", [{"question": "Nice \ud83d"}, {"choices": ["x", "\ude00"]}, {"id": "\ud83d"}])
def test_a_cut_emoji_is_refused_with_its_place(read, cut):
    whole = RECORDS[0] | {"question": "Nice \U0001f600", "answer": "B", "notes": "\ud83d"}
    assert read(lines([whole]), "a.jsonl")[0].text == "Nice \U0001f600"
    with pytest.raises(LabError, match=r"a\.jsonl, line 2: .* half of a character"):
        read(lines([whole, whole | cut]), "a.jsonl")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"choices": "A,B", "C": "C"}, "both name options"),
        ({"choices": "A,B", "options": "C,D"}, "twice"),
        ({"G": "answer"}, "none for option E"),
        ({"question": ""}, "needs a column's name"),
    ],
)
def test_a_mapping_that_would_have_no_effect_is_refused(read, columns, message):
    with pytest.raises(LabError, match=message):
        read(SAVED["plain.csv"], columns=columns)


def test_one_line_says_which_columns_were_used_and_which_ignored(read, capsys, tmp_path):
    read("no,Article,Prompt,A,B,answer,hint\n1,It is red.,Hue?,x,y,A,look\n", columns={"question": "Prompt"})
    assert capsys.readouterr() == (
        "",
        f"{tmp_path / 'exam.csv'}: used 'Article' as passage, 'Prompt' as question, 'A', 'B', 'answer'; "
        "ignored 'no', 'hint'.\n",
    )


def test_a_file_whose_answers_are_all_one_letter_is_pointed_out(read, capsys):
    read(keyed(*[("x y", "A")] * 19, ("x y", "B")))
    assert "Every answer" not in capsys.readouterr().err
    read(keyed(*[("x y", "A")] * 20))
    assert "Every answer is A" in capsys.readouterr().err


def test_unquoted_tsv_keeps_quotation_marks(read):
    assert read('question\tA\tB\tanswer\n"Emma" is by?\tAusten\tEliot\tA\n')[0].text == '"Emma" is by?'


def test_json_numbers_keep_their_spelling(read):
    content = '{"question": "How much?", "choices": [1.50, 1e3, true], "answer": "1.50"}'
    assert read(content, "one.json") == [Question("1", "How much?", ("1.50", "1e3", "True"), 0)]


@pytest.mark.parametrize(
    ("choices", "answer"),
    [
        ("red | green", "B"),
        ("red\ngreen", "green"),
        ({"B": "green", "A": "red"}, "b"),
        ({"text": ["red", "green"], "label": ["1", "2"]}, "2"),
        ([{"text": "red", "label": "B"}, {"text": "green", "label": "A"}], "A"),
    ],
)
def test_shapes_of_choices(read, choices, answer):
    content = lines([{"question": "Grass?", "choices": choices, "answer": answer}])
    assert read(content, "one.jsonl") == [Question("1", "Grass?", ("red", "green"), 1)]


@pytest.mark.parametrize(
    "answer", ["b", "(B)", "B)", "B.", "[b]", "Option B", "green", "GREEN", "B. green", "(b) Green", "\uff22"]
)
def test_ways_of_typing_an_answer(read, answer):
    assert read(keyed(("red green blue", answer)))[0].answer == 1


@pytest.mark.parametrize(
    ("rows", "base", "expected"),
    [
        ([("x y z", "1"), ("x y z", "0")], None, [1, 0]),
        ([("x y z", "1.0"), ("x y z", "3.0")], None, [0, 2]),
        ([("x y z", "1")], 0, [1]),
        ([("x y z", "1")], 1, [0]),
        ([("2 4 6", "2")], 1, [1]),
        ([("2 4 6", "2"), ("x y z", "0")], None, [2, 0]),
        ([("2 4 6", "2"), ("x y z", "y")], None, [0, 1]),
        ([("O A B", "A"), ("x y z", "C")], None, [0, 2]),
        ([("O A B", "A"), ("x y z", "z")], None, [1, 2]),
        ([("O A B", "(A)")], None, [0]),
        ([("Co CO", "CO")], None, [1]),
    ],
)
def test_an_answer_with_several_readings_follows_the_file(read, rows, base, expected):
    assert [each.answer for each in read(keyed(*rows), answer_base=base)] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (keyed(("x y z", "1"), ("x y z", "2")), "row 2: .* from 0 or from 1.*--answer-base"),
        (keyed(("x y z", "0"), ("x y z", "3")), "row 2: .* from 0, but .*row 3"),
        (keyed(("2 4 6", "2")), "row 2: .* by its number or option A by its text"),
        (keyed(("x y z", "A"), ("2 4 6", "2")), "row 3: .* by its number"),
        (keyed(("x y z", "y"), ("5 6 7", "3")), "row 3: the answer 3 is no option's text"),
        (keyed(("O A B", "A")), "row 2: .* option A by its letter or option B by its text"),
        (keyed(("x x z", "x")), "row 2: .* option A or B by its text"),
        (keyed(("x y z", "D")), "row 2: .* none of its 3 options"),
        (keyed(("x y z", "A,B")), "row 2: .* none of its 3 options"),
        (keyed(("x y z", "A. y")), "row 2: .* none of its 3 options"),
        (keyed(("x y z", "")), "row 2: the answer is empty"),
        (keyed(("x", "A")), "row 2 has 1 option"),
        ("question,A,B,C,answer\nWhich?,x,,z,A", "row 2: option B is empty"),
        ("question,A,B,answer\n,x,y,A", "row 2: the question is empty"),
        ("question,A,B,answer\nWell, which?,x,y,A", "row 2 has more cells"),
        ('question,A,B,answer\n"Which?,x,y,A\nWhat?,x,y,A', "row 2: a quotation mark"),
        ("question,A,B,,answer\nWhich?,x,y,z,A", "row 2: 'z' follows the options"),
        ("question,A,B,D,answer\nWhich?,x,y,z,A", "none for option C"),
        ("question,A,B,answer,Answer\nWhich?,x,y,A,B", "the same name"),
        ("question,A,B,answer,correct answer\nWhich?,x,y,A,B", "could each be the column 'answer'"),
        ("question,A,B,B,answer\nWhich?,x,y,z,A", "the same name"),
        ("question,option0,option1,option2,answer\nWhich?,x,y,z,0", "start at 'option0'"),
        ("question,choices,answer\nWhich?,x|y,A\nWhat?,|x| |y,B", "row 3: .* part of an option"),
        ('question,choices,answer\nWhich?,"1,000, 2,000",A', "row 2: it is not clear"),
        ("Prompt;A;B;answer\nWhich?;x;y;A", "among 'Prompt', 'A'.*--column question="),
        ("question,A,B\nWhich?,x,y", "--column answer="),
        ("question,A,B,answer\n", "holds no questions"),
        ("", "is empty"),
        (delimited(TABLE[:1]).encode("utf-16-le"), "NUL characters.*--encoding utf-16le"),
    ],
)
def test_ambiguous_or_broken_tables_are_refused(read, content, message):
    with pytest.raises(LabError, match=rf"exam\.csv.*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", lines(RECORDS) + '{"question": ', "line 4.* not valid JSON"),
        ("a.jsonl", '{"question": "Q", "choices": ["x", "y"], "answer": "A", "answer": "B"}', "same name"),
        ("a.json", '[{"question": "Q", "choices": ["x", "y"], "answer": [0, 1]}]', "item 1: .* one text"),
        ("a.json", "[1]", "item 1: .* not an object"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.xlsx", "question", "not a readable xlsx"),
        ("a.csv.gz", "question", "cannot be read"),
        ("a.docx", "", "Save it as one of .csv"),
    ],
)
def test_broken_files_are_refused(read, name, content, message):
    with pytest.raises(LabError, match=message):
        read(content, name)


def test_mapped_columns_override_the_usual_names(read):
    content = "Prompt,question,o1,o2,Key,Topic\nGrass?,7,red,green,o2,Plants\n"
    columns = {"question": "prompt", "choices": "o1, o2", "answer": "Key", "subject": "Topic"}
    assert read(content, columns=columns) == [Question("Plants/1", "Grass?", ("red", "green"), 1, "Plants")]
    with pytest.raises(LabError, match="no column 'o3'"):
        read(content, columns=columns | {"choices": "o1,o3"})
    with pytest.raises(LabError, match="Did you mean 'answer'"):
        read(content, columns={"anwser": "Key"})


def test_passages_subjects_and_ids(read):
    content = "id,subject,context,question,A,B,answer\n7,Art,It is red.,Hue?,x,y,A\n7,art ,,Who?,x,y,A\n"
    assert [(each.id, each.subject, each.text) for each in read(content)] == [
        ("7", "Art", "It is red.\nHue?"),
        ("7#2", "Art", "Who?"),
    ]


def test_unlabelled_questions_need_no_answers(read):
    assert read("question,A,B\nWhich?,x,y\n", labelled=False) == [Question("1", "Which?", ("x", "y"), -1)]


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 2), ("MAX_BYTES", 150)])
def test_input_past_a_limit_is_refused(read, monkeypatch, limit, value):
    monkeypatch.setattr(contents, limit, value)
    with pytest.raises(LabError, match="more than the limit"):
        read(gzip.compress(keyed(*[("x y", "A")] * 50).encode()), "exam.csv.gz")


@pytest.mark.parametrize("thousand", ["1,000", "1.000"])
def test_a_thousand_with_a_separator_is_never_the_number_one(thousand, read):
    def answered(*options):
        return delimited([TABLE[0], ["Colour?", *"wxyz", "y"], ["Grams in a kilo?", *options, thousand]])

    with pytest.raises(LabError, match=r"row 3: the answer .* names none of its 4 options"):
        read(answered("1", "10", "100", "1000"))
    assert read(answered("1", "10", "100", thousand))[1].answer == 3


@pytest.mark.parametrize(("choices", "right"), [("B,C,D", "b"), ("B,A", "b"), ("A,B,C", "b"), ("D,B", "b")])
def test_an_answer_that_names_a_lettered_column_follows_that_column(choices, right, read):
    (question,) = read("question,A,B,C,D,answer\nWhich?,a,b,c,d,B\n", columns={"choices": choices})
    assert question.options[question.answer] == right


@pytest.mark.parametrize("order", [1, -1])
def test_whether_text_is_the_whole_prompt_does_not_depend_on_the_first_row(order, read):
    def rows(*texts):
        questions = ["One,\r\nor two?", "Why?", "How?"]
        records = [
            {"question": q, "text": text, "choices": ["x", "y"], "answer": "A"}
            for q, text in zip(questions, texts, strict=True)
        ]
        return lines(records[::order])

    prompts = read(rows("One,\nor two? A", "Why? A", None), "exam.jsonl")
    assert [each.text for each in prompts[::order][1:]] == ["Why?", "How?"]
    passages = read(rows("", "A tale.", "More."), "exam.jsonl")
    assert [each.text for each in passages[::order][1:]] == ["A tale.\nWhy?", "More.\nHow?"]
    unclear = rows("A tale.", "She asked: why?", "More.")
    with pytest.raises(LabError, match=r"line 2: 'text' holds the question.*--column passage=text"):
        read(unclear, "exam.jsonl")
    assert read(unclear, "exam.jsonl", columns={"passage": "text"})[1].text == "She asked: why?\nWhy?"
