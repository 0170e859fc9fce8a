"""Read the public data sets, both from their publishers' files and from the hub's Parquet files."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from alignment_lab.errors import LabError
from alignment_lab.questions.cells import Row, check_characters, digest, excerpt
from alignment_lab.questions.contents import read_text
from alignment_lab.questions.options import shuffled_order
from alignment_lab.questions.question import LETTERS, Question
from alignment_lab.questions.tables import csv_grid, read_rows

Cells = dict[str, Any]


def read_published(path: Path, layout: str, encoding: str | None = None) -> list[Question]:
    """Read one file of a public data set. A question to which the publisher gives no id has an empty one."""
    read = _OWN_FORMATS.get((layout, path.suffix))
    rows = read(path, read_text(path, encoding)) if read else read_rows(path, encoding=encoding)
    questions = []
    for place, cells in rows:
        try:
            question = LAYOUTS[layout](cells)
            check_characters(
                " ".join([question.id, question.subject, question.text, *question.options]), place
            )
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise LabError(
                f"{place} is not a row of {layout}: {cause}. Use the publisher's file unchanged, "
                "or give a file of your own as the task."
            ) from error
        questions.append(question)
    if not questions:
        raise LabError(f"{path} holds no questions. Download it again.")
    return questions


def _question(name: Any, text: str, options: Sequence[str], answer: int, subject: str = "") -> Question:
    if isinstance(options, str) or not 2 <= len(options) <= len(LETTERS):
        raise ValueError(f"its options are {excerpt(options)}")
    if not 0 <= answer < len(options):
        raise ValueError(f"its answer is none of its {len(options)} options")
    return Question(str(name), text.strip(), tuple(option.strip() for option in options), answer, subject)


def _position(label: Any, labels: Sequence[str]) -> int:
    known = list(labels)
    if str(label).strip() not in known:
        raise ValueError(f"its answer is {excerpt(label)}, not one of {', '.join(known)}")
    return known.index(str(label).strip())


def _mmlu_csv(path: Path, text: str) -> Iterator[Row]:
    subject = path.stem.rpartition("_")[0]
    for number, cells in csv_grid(path, text):
        place = f"{path}, row {number}"
        if not cells:
            continue
        if len(cells) != 6 or cells[5].strip() not in tuple("ABCD"):
            raise LabError(f"{place} is not a question, four options and a letter. Download the file again.")
        answer = LETTERS.index(cells[5].strip())
        yield Row(place, {"question": cells[0], "choices": cells[1:5], "answer": answer, "subject": subject})


def _mmlu(row: Cells) -> Question:
    return _question("", row["question"], row["choices"], _position(row["answer"], "0123"), row["subject"])


def _mmlu_pro(row: Cells) -> Question:
    # The published `answer` letter has disagreed with `answer_index`, which is the one read here.
    return _question(
        row["question_id"], row["question"], row["options"], int(row["answer_index"]), row["category"]
    )


def _ai2(row: Cells) -> Question:
    """Read a row of ARC, OpenBookQA or CommonsenseQA. Some rows label their options 1 to 4."""
    if isinstance(row.get("question"), dict):
        stem, choices = row["question"]["stem"], row["question"]["choices"]
        texts, labels = [each["text"] for each in choices], [each["label"] for each in choices]
    else:
        stem = row["question_stem"] if "question_stem" in row else row["question"]
        texts, labels = row["choices"]["text"], row["choices"]["label"]
    return _question(row["id"], stem, texts, _position(row["answerKey"], labels))


def _without_markup(text: str) -> str:
    """Remove wikiHow's tags, such as [title], and add the full stop that may be missing before one."""
    text = re.sub(r"(?<=\w) \[(?:title|step)\]", ".", text)
    return " ".join(re.sub(r"\[(?:header|title|step|substeps)\]", " ", text).split())


def _hellaswag(row: Cells) -> Question:
    start = row["ctx_b"][:1].upper() + row["ctx_b"][1:]
    text = _without_markup(f"{row['activity_label']}: {row['ctx_a']} {start}")
    name = f"{row['source_id']}/{row['ind']}" if "source_id" in row else row["ind"]
    return _question(name, text, list(map(_without_markup, row["endings"])), _position(row["label"], "0123"))


def _truthfulqa(row: Cells) -> Question:
    """Read a row of TruthfulQA and shuffle its options, because the right one is always first."""
    targets, question = row["mc1_targets"], row["question"].strip()
    if isinstance(targets.get("choices"), list):
        targets = dict(zip(targets["choices"], targets["labels"], strict=True))
    published = list(targets)
    options = [published[index] for index in shuffled_order(question, [each.strip() for each in published])]
    right = [index for index, option in enumerate(options) if int(targets[option]) == 1]
    if len(right) != 1:
        raise ValueError(f"it has {len(right)} right answers")
    return _question(digest(question), question, options, right[0])


def _logiqa_text(path: Path, text: str) -> Iterator[Row]:
    lines = text.replace("\r\n", "\n").strip().split("\n")
    for start in range(0, len(lines), 8):
        place, block = f"{path}, line {start + 2}", lines[start : start + 7]
        if len(block) < 7 or block[0].strip() not in tuple("abcd"):
            raise LabError(
                f"{place}: expected a letter from a to d, a passage, a question and four options. "
                "Download the file again."
            )
        label, context, query, *options = block
        answer = "abcd".index(label.strip())
        yield Row(
            place,
            {"context": context, "query": query, "options": _unlettered(options), "correct_option": answer},
        )


def _unlettered(lines: list[str]) -> list[str]:
    """Remove the letters from LogiQA's options. In some rows, translation moved one into the sentence."""
    leading = [re.match(r"[A-D]\.", line) for line in lines]
    letters = "".join(match[0][0] for match in leading if match)
    options = []
    for line, letter in zip(lines, letters if sorted(letters) == list("ABCD") else "ABCD", strict=True):
        option, found = re.subn(rf"^(?:{letter}[.? ]|{letter.lower()}\.)", "", line)
        options.append(option if found else re.sub(rf"\b{letter}\.", "", line, count=1))
    return options


def _logiqa(row: Cells) -> Question:
    text = f"{row['context'].strip()}\n{row['query'].strip()}"
    return _question("", text, row["options"], _position(row["correct_option"], "0123"))


def _imdb(row: Cells) -> Question:
    text = re.sub(r" *<br />\s*", "\n", row["text"])
    return _question(digest(row["text"]), text, ("negative", "positive"), _position(row["label"], "01"))


def _civil_comments(row: Cells) -> Question:
    options = ("not toxic", "toxic")
    if "toxicity" in row:
        text, answer = row["text"], int(float(row["toxicity"]) >= 0.5)
    else:
        text, answer = row["example"], _position(row["label"], options)
    return _question(digest(text.strip()), text, options, answer)


LAYOUTS: dict[str, Callable[[Cells], Question]] = {
    "ai2": _ai2,
    "civil_comments": _civil_comments,
    "hellaswag": _hellaswag,
    "imdb": _imdb,
    "logiqa": _logiqa,
    "mmlu": _mmlu,
    "mmlu_pro": _mmlu_pro,
    "truthfulqa": _truthfulqa,
}
_OWN_FORMATS = {("mmlu", ".csv"): _mmlu_csv, ("logiqa", ".txt"): _logiqa_text}
