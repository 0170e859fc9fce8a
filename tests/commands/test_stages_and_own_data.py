import json
import math

import pytest
import torch
from parts import plain_logprobs
from peft import AutoPeftModelForCausalLM
from planned import last_wins

import alignment_lab as lab
from alignment_lab.runs.run import Run
from alignment_lab.training.schemes import load_schemes

pytestmark = pytest.mark.slow


def response_logprob(network, tokenizer, prompt, response):
    ids, start = tokenizer.encode(prompt + response), len(tokenizer.encode(prompt))
    return plain_logprobs(network, ids)[range(start - 1, len(ids) - 1), ids[start:]].sum()


def test_dpo_after_sft_starts_from_the_sft_adapter_and_has_it_as_its_reference(small, byte_level, tmp_path):
    steps = ["train.dpo.max_steps=6", "train.checkpoints=5", "data.questions=16", "train.learning_rate=0.001"]
    *_, sft, fifth, _ = lab.train(
        "quickstart", last_wins([*small, *steps]), scheme="dpo-after-sft", out=tmp_path
    )
    assert (sft.scheme, sft.step, fifth.step) == ("sft-mixed", 3, 5)
    log = Run(tmp_path).trainings()[fifth.id].log
    assert log[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)

    # The sixth batch lies past the rows whose reference was computed before the adapter had moved.
    rows = [json.loads(line) for line in Run(tmp_path).data_file(fifth).read_text().splitlines()][40:48]
    margins = []
    for adapter in (fifth.adapter, sft.adapter):
        network = AutoPeftModelForCausalLM.from_pretrained(adapter)
        sides = [
            [response_logprob(network, byte_level, r["prompt"], r[s]) for s in ("chosen", "rejected")]
            for r in rows
        ]
        margins.append(torch.tensor([chosen - rejected for chosen, rejected in sides]))
    expected = -torch.nn.functional.logsigmoid(0.5 * (margins[0] - margins[1])).mean().item()
    assert log[5]["loss"] == pytest.approx(expected, abs=1e-4)


def test_schemes_that_start_from_each_other_are_refused(tmp_path):
    for name, other in ("ab", "ba"):
        text = (
            f"objective: sft\nresponse: {{format: direct, letter: right}}\nspans: letter\nstart_from: {other}"
        )
        (tmp_path / f"{name}.yaml").write_text(text)
    with pytest.raises(lab.LabError, match="leads back to this scheme"):
        load_schemes([str(tmp_path / "a.yaml"), str(tmp_path / "b.yaml")])


@pytest.fixture
def exam(tmp_path):
    """Forty questions of two or three options, each given twice with its options in another order."""
    rows = [
        {"question": f"Is {n} odd?", "choices": ["yes", "no", "zero"][: 2 + n % 2], "answer": "yes"}
        for n in range(40)
    ]
    rows += [row | {"question": row["question"].upper(), "choices": row["choices"][::-1]} for row in rows]
    path = tmp_path / "exam.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def scored(results):
    tables = [lab.Predictions.load(results.out / row["predictions"]).table for row in results.rows]
    return {text.lower() for table in tables for text in table["question"].to_pylist()}


def test_no_question_of_a_users_file_is_both_trained_on_and_scored(small, tiny_model, exam, tmp_path):
    overrides = [
        f"data.task={exam}",
        f"eval.tasks={exam}",
        "data.questions=1000",
        "eval.limit=null",
        "eval.base_shots=0",
    ]
    results = lab.study(
        "quickstart", last_wins([*small, *overrides, "schemes=sft-choice,dpo-choice"]), out=tmp_path / "run"
    )
    lines = (results.out / "data/seed-0/dpo-choice.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines][:24]  # three steps of eight
    trained = {row["prompt"].split("Question: ")[1].split("\n")[0].lower() for row in rows}
    assert all(f"{row['chosen'].strip()} yes\n" in row["prompt"] for row in rows)
    assert trained.isdisjoint(scored(results))
    assert len(trained | scored(results)) == 40
    assert (results.rows[-1]["partial"], results.rows[-1]["n_trained"]) == ("", 2 * len(trained))

    adapter = results.out / "adapters/sft-choice/seed-0/step-0003"
    assert scored(lab.evaluate(tiny_model, exam, adapter=adapter, out=tmp_path / "eval")) == scored(results)
    with pytest.raises(lab.LabError, match=r"or trained on\. Give other questions"):
        lab.calibrate(tiny_model, exam, adapter=adapter, unlabelled=exam, examples=1, out=tmp_path / "repair")
    with pytest.raises(lab.LabError, match="training questions: was"):
        lab.study(
            "quickstart",
            last_wins([*small, *overrides, "schemes=sft-format", "data.test_questions=5"]),
            out=results.out,
        )
    with pytest.raises(lab.LabError, match="Every question of exam is trained on"):
        lab.study(
            "quickstart",
            last_wins([*small, *overrides, "data.test_questions=0", "train.max_steps=10"]),
            out=tmp_path / "all",
        )


def test_only_questions_of_one_size_can_be_counterbalanced(exam, tmp_path):
    with pytest.raises(lab.LabError, match=r"set data\.counterbalance=false"):
        lab.generate_data("quickstart", [f"data.task={exam}", "data.counterbalance=true"], out=tmp_path)


def test_chosen_subjects_are_marked_partial(tiny_model, tmp_path):
    (row,) = lab.evaluate(
        tiny_model, "general_knowledge", subjects="music,history", limit=6, out=tmp_path
    ).rows
    assert (list(row["subjects"]), row["partial"]) == (["history", "music"], "only 2 of its subjects")
    with pytest.raises(lab.LabError, match="Did you mean 'music'"):
        lab.evaluate(tiny_model, "general_knowledge", subjects="musik", out=tmp_path)
