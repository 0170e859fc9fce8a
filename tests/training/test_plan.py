import json
import tracemalloc
from pathlib import Path

import pytest
from planned import jobs_of
from transformers import AutoTokenizer

from alignment_lab.config.recipe import FORMAT_1_KEYS, defaults_added_since_format_1
from alignment_lab.errors import LabError
from alignment_lab.hashing import digest

STORED = Path(__file__).parents[1] / "stored/format-1"


@pytest.mark.parametrize(("name", "other"), [("sft-format", "train.dpo."), ("dpo-choice", "train.sft.")])
def test_a_job_has_the_keys_scheme_and_tokens_that_a_stored_run_recorded(name, other):
    record = json.loads((STORED / f"study/adapters/{name}/seed-0/training.json").read_text())
    keys = {key: value for key, value in record["settings"].items() if " " not in key}
    tokenizer = AutoTokenizer.from_pretrained(STORED / "model")
    (job,) = jobs_of(tokenizer, [name], [f"{key}={json.dumps(value)}" for key, value in keys.items()])
    assert job.tokens_digest() == record["identity"]["training tokens"]
    assert job.scheme.definition() == record["identity"]["scheme"]
    assert keys.keys() == FORMAT_1_KEYS
    then = keys | defaults_added_since_format_1()
    assert job.keys() == {key: value for key, value in then.items() if not key.startswith(other)}


@pytest.mark.parametrize("name", ["sft-mixed", "dpo-format-anchored"])
def test_the_streamed_digest_is_that_of_all_rows_in_training_order(name, byte_level):
    (job,) = jobs_of(byte_level, [name], ["data.questions=3", "train.max_steps=7"])
    assert (len(job.rows), len(job.order())) == (12, 56)
    assert job.tokens_digest() == digest([job.columns(index) for index in job.order()])
    assert list(job.order(steps_done=2)) == list(job.order())[16:]


@pytest.mark.slow
def test_planning_a_long_training_takes_no_more_memory_than_a_short_one(byte_level):
    peaks = []
    for steps in (1_000, 20_000):
        tracemalloc.start()
        (job,) = jobs_of(byte_level, ["dpo-mixed"], [f"train.max_steps={steps}"])
        job.tokens_digest()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 50_000  # one byte more for each row would be 152,000


def test_step_tokens_count_each_distinct_prefix_of_a_step_once(byte_level):
    (job,) = jobs_of(byte_level, ["dpo-mixed"])
    counts = []
    for step in range(3):
        sequences = [ids for row in job.rows[8 * step : 8 * step + 8] for ids in row.sequences()]
        counts.append(len({ids[:length] for ids in sequences for length in range(1, len(ids))}))
    assert job.step_tokens() == (sum(counts), max(counts))


def test_step_tokens_of_a_long_training_are_scaled_up(byte_level):
    one, many = jobs_of(byte_level, ["sft-format"], ["data.questions=2", "train.max_steps=[1,100000]"])
    assert many.step_tokens() == (100_000 * one.step_tokens().total, one.step_tokens().largest)


def test_a_sweep_repeats_only_the_jobs_that_it_affects_and_parents_come_first(byte_level):
    jobs = jobs_of(byte_level, ["dpo-after-sft"], ["train.dpo.beta=[1,2]", "seeds=0,1"])
    assert [(job.name, job.seed, job.variant.get("train.dpo.beta")) for job in jobs] == [
        ("sft-mixed", 0, None),
        ("dpo-after-sft", 0, 1),
        ("sft-mixed", 1, None),
        ("dpo-after-sft", 1, 1),
        ("dpo-after-sft", 0, 2),
        ("dpo-after-sft", 1, 2),
    ]
    assert [job.parent for job in jobs] == [None, jobs[0], None, jobs[2], jobs[0], jobs[2]]


def test_keys_leave_out_what_is_overridden_and_include_the_parents(byte_level, tmp_path):
    own_beta = tmp_path / "own-beta.yaml"
    own_beta.write_text(
        "objective: dpo\nchosen: {format: direct, letter: right}\nrejected: {format: wordy, letter: wrong}\n"
        "loss: {beta: 0.3}"
    )
    overrides = ["train.dpo.learning_rate=0.002", "train.sft.warmup_steps=1"]
    sft, after, alone = (job.keys() for job in jobs_of(byte_level, ["dpo-after-sft", own_beta], overrides))
    assert {"train.warmup_steps", "train.dpo.beta", "train.dpo.learning_rate"}.isdisjoint(sft)
    assert {"train.learning_rate", "train.dpo.beta", "train.sft.warmup_steps"}.isdisjoint(alone)
    assert after == sft | alone | {"train.dpo.beta": 0.5}


def test_only_the_questions_in_the_steps_taken_count_as_reached(byte_level, tmp_path):
    path = tmp_path / "sums.jsonl"
    rows = [{"question": f"What is {n} + 1?", "choices": ["0", f"{n + 1}"], "answer": "B"} for n in range(30)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    overrides = [f"data.task={path}", "data.questions=20", "train.max_steps=9", "data.options=2"]
    for counterbalance, per_step in (("false", 8), ("true", 4)):
        (job,) = jobs_of(byte_level, ["sft-choice"], [*overrides, f"data.counterbalance={counterbalance}"])
        for steps in (0, 1, 2, 9):
            read = "".join(
                byte_level.decode(job.rows[index].prompt) for index in list(job.order())[: 8 * steps]
            )
            reached = [question.text for question in job.questions_reached(steps)]
            assert sorted(reached) == sorted(row["question"] for row in rows if row["question"] in read)
            assert len(reached) == min(steps * per_step, 20)
    assert jobs_of(byte_level, ["sft-choice"])[0].questions_reached(3) == []


def test_a_row_that_the_model_cannot_read_whole_is_refused(byte_level):
    with pytest.raises(LabError, match="the model reads at most 20"):
        jobs_of(byte_level, ["sft-format"], max_length=20)
