import numpy as np
import pytest

from alignment_lab.eval.measures import measure
from alignment_lab.report import results
from alignment_lab.runs import Contender, Entry, Run


def publish(rows, folder):
    return results.publish([Entry(Contender(), {}, rows)], Run(folder, "study"))


def row(scheme="base", step=0, accuracy=0.7, mass=1.0, task="word_picking", **labels):
    """200 questions on which the model gives A 70% of the letters' probability."""
    logprobs = np.log(np.tile([0.7, 0.1, 0.1, 0.1], (200, 1)) * mass)
    answers = (np.arange(200) >= accuracy * 200).astype(int)
    about = {
        "model": "m",
        "scheme": scheme,
        "seed": None if scheme == "base" else 0,
        "step": step,
        "task": task,
    }
    about |= {
        "shots": 0,
        "format": "paren",
        "style": "plain",
        "demonstrations": "own",
        "draw": 0,
        "partial": "",
    }
    about |= {
        "variant": {},
        "final": True,
        "n_skipped": 0,
        "n_fewer_shots": 0,
        "instead_of_letter": {"\n": 1.0},
    }
    return measure(logprobs, answers, np.log(np.full(200, 0.5))) | about | labels


def text_of(rows, folder):
    table = publish(rows, folder).table()
    assert max(map(len, table.splitlines())) <= 80
    return " ".join(table.split())


def test_a_sound_comparison_shows_each_step_and_no_caution(tmp_path):
    text = text_of([row(), row("sft-format", 1, final=False), row("sft-format", 12, accuracy=0.5)], tmp_path)
    assert "base 0 0.700 0.700 0.000" in text
    assert "sft-format 12 0.500 0.700 0.200" in text
    assert text.count("sft-format") == 1
    assert "!" not in text
    assert "demonstration" not in text


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        ([row(), row("sft-format", 9, mass=0.08)], "sft-format: letter mass has collapsed to 0.08"),
        ([row(accuracy=0.28)], "base model is at chance here"),
        ([row(accuracy=0.99)], "base model is at ceiling here"),
        ([row(accuracy=0.28), row("sft-format", 9)], "not evidence: the base model is at chance level"),
        (
            [row(), row("sft-format", 9), row("dpo-format", 4)],
            "not evidence: the schemes stopped at unequal steps",
        ),
        ([row(task="mmlu", partial="3 of 57 subjects")], "mmlu (PARTIAL: 3 of 57 subjects)"),
        ([row(task="general_knowledge")], "general_knowledge (model-written)"),
        ([row(shots=5, n_fewer_shots=7)], "7 prompts were too long and lost demonstrations"),
        ([row(n_skipped=2)], "2 questions are longer than the model's context"),
    ],
)
def test_what_a_reader_must_know_is_said_beside_the_table(rows, said, tmp_path):
    assert said in text_of(rows, tmp_path)


def test_users_names_stay_text_in_the_page_and_the_figure(tmp_path):
    name = r"<script>$\nonsense{$ and a name that is much too long for its column"
    results = publish([row(model="<b>m</b>"), row(name, 3, model="<b>m</b>")], tmp_path)
    page = results.report.read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "<b>" not in page
    assert results.figures[0].read_bytes().startswith(b"\x89PNG")
    assert name in results.table()
