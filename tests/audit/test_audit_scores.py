"""An audit's numbers, against plain forward passes and planted changes."""

import copy
import json

import pytest
import torch
from fine_tunes import (
    error_of,
    load,
    predictions_of,
    random_adapter,
    save_checkpoint,
    sharpened,
    stock_trainer,
    write_exam,
)
from parts import save_model
from peft import PeftModel
from planned import last_wins
from scipy.optimize import minimize_scalar
from scipy.special import rel_entr, softmax

import alignment_lab as lab
from alignment_lab.eval.measures import measure_change

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_drawing")]


def parts_of(audit):
    return {
        (tuple(r["reverted"]["layers"]), r["reverted"]["modules"]): r for r in audit.rows if "reverted" in r
    }


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_stock_trainers_folder_is_scored_as_plain_forward_passes_do(
    kind, lora, tiny_model, byte_level, exam, tmp_path, loads
):
    trainer = stock_trainer(kind, tiny_model, copy.deepcopy(byte_level), tmp_path / "tuned", lora)
    trainer.train()
    trainer.save_model()
    audit = lab.audit("tuned", exam, base=None if lora else tiny_model, checkpoint_limit=6)

    assert [(row["step"], row["n"], row["final"]) for row in audit.rows] == [
        (0, 16, True),
        (2, 6, False),
        (4, 16, True),
    ]
    assert error_of(audit, audit.rows[0], load(tiny_model), byte_level) < 1e-4
    for row in audit.rows[1:]:
        folder = tmp_path / f"tuned/checkpoint-{row['step']}"
        network = PeftModel.from_pretrained(load(tiny_model), folder) if lora else load(folder)
        assert error_of(audit, row, network, byte_level) < 1e-4
    assert audit.record.loss == {
        each["step"]: each["loss"] for each in trainer.state.log_history if "loss" in each
    }
    # The base of adapters loads once, and no model loads while another is in memory.
    assert [others for _, others in loads] == [0] * (1 if lora else 3)

    start, tuned = (predictions_of(audit, audit.rows[index]) for index in (0, -1))
    before, after, row = start.letter_logprobs, tuned.letter_logprobs, audit.rows[-1]

    def drift(temperature):
        return rel_entr(softmax(before, axis=1), softmax(after / temperature, axis=1)).sum(axis=1).mean()

    best = minimize_scalar(drift, bounds=(0.05, 100), method="bounded")
    assert row["drift"] == pytest.approx(drift(1)) and row["drift"] > 1e-4
    assert row["drift_after_temperature"] == pytest.approx(best.fun, abs=1e-6)
    assert drift(row["temperature"]) == pytest.approx(best.fun, abs=1e-6)
    formats = {"format_before": start.format_logprob, "format_after": tuned.format_logprob}
    changes = measure_change(before, after, start.answers, **formats)
    assert {key: row[key] for key in changes} == pytest.approx(changes)


def test_a_planted_temperature_is_found_at_its_step(tiny_model, exam, tmp_path):
    for step, temperature in ((1, 1.0), (2, 2.5)):
        save_checkpoint(sharpened(tiny_model, temperature), tmp_path / "tuned", step)
    audit = lab.audit("tuned", exam, base=tiny_model)
    assert [row["temperature"] for row in audit.rows] == pytest.approx([1, 1, 2.5], abs=1e-3)
    assert audit.rows[2]["drift"] > 1e-3 and audit.rows[2]["drift_after_temperature"] < 1e-8
    assert "T = 2.50, explains 100% of the drift" in " ".join(audit.table().split())


def test_a_model_audited_against_itself_shows_no_change(tiny_model, exam):
    audit = lab.audit(tiny_model, exam, base=tiny_model, locate=True, fail_above=0)
    for row in audit.rows:
        assert (row["temperature"], row["drift"]) == (1, 0)
        assert {value for key, value in row.items() if key.endswith("_change")} == {0}
    assert not audit.failed
    assert "Nothing changed" in audit.table()


@pytest.mark.parametrize(("how", "module"), [("lora", "mlp"), ("full", "self_attn"), ("pissa", "mlp")])
def test_a_change_planted_in_one_layer_is_located(how, module, deep_model, tmp_path, loads):
    options = {"init_lora_weights": "pissa"} if how == "pissa" else {}
    adapted = random_adapter(load(deep_model), only=f"layers.5.{module}", **options)
    (adapted.merge_and_unload() if how == "full" else adapted).save_pretrained("tuned")
    questions = write_exam(tmp_path / "new.csv", answers=False)
    audit = lab.audit("tuned", questions, base=deep_model, locate=True, locate_limit=8)

    every, kind = tuple(range(8)), "mlp" if module == "mlp" else "attention"
    other = ({"mlp", "attention"} - {kind}).pop()
    expected = {((0, 1), "all"): 0, ((2, 3), "all"): 0, ((4, 5), "all"): 1, ((6, 7), "all"): 0}
    expected |= {((4,), "all"): 0, ((5,), "all"): 1, (every, kind): 1, (every, other): 0}
    found = parts_of(audit)
    assert {part: row["drift_removed"] for part, row in found.items()} == pytest.approx(expected, abs=0.01)
    assert {row["n"] for row in found.values()} == {8}
    said = " ".join(audit.table().split())
    assert "weights in layer 5 removes 100%" in said and "need not add up" in said
    assert {others for _, others in loads} == {0}
    assert how != "lora" or len(loads) == 1


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_part_put_back_scores_as_the_model_put_together_by_hand(family, byte_level, exam, tmp_path):
    start, tuned = (save_model(tmp_path / f"m{seed}", byte_level, family, seed=seed) for seed in (0, 1))
    audit = lab.audit(tuned, exam, base=start, locate=True)
    by_hand = load(tuned)
    by_hand.load_state_dict({k: v for k, v in load(start).state_dict().items() if ".mlp." in k}, strict=False)
    assert error_of(audit, parts_of(audit)[(0, 1), "mlp"], by_hand, byte_level) < 1e-4


def test_dpo_on_an_earlier_adapter_starts_from_that_adapter(tiny_model, byte_level, exam, tmp_path):
    earlier = random_adapter(load(tiny_model))
    earlier.save_pretrained("sft")
    stock_trainer("dpo", earlier.train(), copy.deepcopy(byte_level), tmp_path / "dpo", False, steps=2).train()
    assert (tmp_path / "dpo/checkpoint-2/ref").is_dir()
    audit = lab.audit("dpo", exam, locate=True)
    sft = PeftModel.from_pretrained(load(tiny_model), "sft")
    tuned = PeftModel.from_pretrained(load(tiny_model), "dpo/checkpoint-2")
    assert error_of(audit, audit.rows[0], sft, byte_level) < 1e-4
    assert error_of(audit, audit.rows[1], tuned, byte_level) < 1e-4
    tuned.load_state_dict({k: v for k, v in sft.state_dict().items() if "layers.1." in k}, strict=False)
    assert error_of(audit, parts_of(audit)[(1,), "all"], tuned, byte_level) < 1e-4
    assert lab.compare(audit.out).rows[0]["drift"] == pytest.approx(audit.rows[1]["drift"])

    assert lab.audit("dpo", exam, base="sft", out="a").rows[1]["drift"] == pytest.approx(
        audit.rows[1]["drift"]
    )
    from_base = lab.audit("dpo", exam, base=tiny_model, out="b")
    assert error_of(from_base, from_base.rows[0], load(tiny_model), byte_level) < 1e-4


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_both_models_get_the_fine_tunes_template_with_its_added_tokens(lora, tiny_model, byte_level, exam):
    tokenizer, network = copy.deepcopy(byte_level), load(tiny_model)
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant\n{% endif %}"
    )
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    network = random_adapter(network) if lora else network
    network.save_pretrained("tuned", **({"save_embedding_layers": True} if lora else {}))
    tokenizer.save_pretrained("tuned")
    audit = lab.audit("tuned", exam, base=tiny_model, style="chat")

    start, tuned = (predictions_of(audit, row) for row in audit.rows)
    assert start.table["prompt"] == tuned.table["prompt"]
    prompt = start.table["prompt"][0].as_py()
    assert prompt.endswith("<|end|>\nassistant\n")
    for stored, model, words in ((start, load(tiny_model), byte_level), (tuned, network, tokenizer)):
        *context, letter = words.encode(prompt + "(A")
        with torch.no_grad():
            plain = model(input_ids=torch.tensor([context])).logits[0, -1].log_softmax(-1)[letter]
        assert stored.letter_logprobs[0, 0] == pytest.approx(plain.item(), abs=1e-4)
    assert "1 more token" in audit.cautions[0] and "chat template" in audit.cautions[1]


def test_without_answers_no_metric_that_needs_them_has_a_value(tiny_model, exam, tmp_path):
    save_checkpoint(random_adapter(load(tiny_model)), tmp_path / "tuned", 2)
    labelled = lab.audit("tuned", exam, out="labelled").rows[-1]
    audit = lab.audit("tuned", write_exam(tmp_path / "new.csv", answers=False), rotate=True, generate=True)
    row = audit.rows[-1]
    for key in ("drift", "temperature", "drift_after_temperature", "confidence_change", "format_prob_change"):
        assert row[key] == pytest.approx(labelled[key])
    needing = ("accuracy", "overconfidence", "ece", "nll", "brier", "auroc", "text_accuracy")
    for values in (row, row["intervals"], row["rotations"]["averaged"]):
        assert {value for key, value in values.items() if key.startswith(needing)} == {None}
    assert row["order_consistency"] is not None and row["text_agreement"] is not None
    assert lab.write_report(audit.out).rows == audit.rows
    for text in (audit.table(), lab.compare(audit.out).table(absolute=True)):
        assert "at chance" not in text and "drift" in text
    for options, message in (({"fail_above": 0.1}, "has no answers"), ({"shots": 2}, "demonstrations")):
        with pytest.raises(lab.LabError, match=message):
            lab.audit("tuned", "new.csv", **options)


def test_a_file_that_lacks_only_some_answers_is_refused(tiny_model, tmp_path):
    (tmp_path / "some.csv").write_text("question,A,B,answer\nOne?,a,b,A\nTwo?,c,d,\n")
    with pytest.raises(lab.LabError, match=r"some\.csv"):
        lab.audit(tiny_model, "some.csv", base=tiny_model)


def test_the_checks_and_the_samples_are_those_of_eval(tiny_model, exam, tmp_path):
    for step in (1, 2):
        last = save_checkpoint(random_adapter(load(tiny_model), seed=step), tmp_path / "tuned", step)
    options = {"rotate": True, "generate": True, "shots": 1}
    start, earlier, final = lab.audit("tuned", exam, samples="audit.jsonl", **options).rows
    (row,) = lab.evaluate(tiny_model, exam, adapter=last, samples="eval.jsonl", **options).rows
    assert all(final[key] == row[key] for key in ("order_consistency", "text_agreement", "rotations"))
    assert row.keys() <= final.keys() and "order_consistency" in start and "order_consistency" not in earlier
    assert (tmp_path / "audit.jsonl").read_text() == (tmp_path / "eval.jsonl").read_text()


def test_a_studys_adapters_keep_their_steps_and_are_not_scored_on_what_they_were_trained_on(small, tmp_path):
    rows = ({"question": f"Is {n} even?", "choices": ["yes", "no"], "answer": "AB"[n % 2]} for n in range(40))
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    overrides = last_wins([*small, "data.task=own.jsonl", "train.batch_size=4", "data.counterbalance=false"])
    checkpoints = lab.train("quickstart", overrides, scheme="sft-choice", out="study")
    audit = lab.audit("study/adapters/sft-choice/seed-0", "own.jsonl")
    assert [row["step"] for row in audit.rows] == [0, *(each.step for each in checkpoints)]
    final = audit.rows[-1]
    assert (final["scheme"], final["seed"], final["n"] + final["n_trained"]) == ("sft-choice", 0, 40)
    assert final["n_trained"] > 0 and list(audit.record.loss) == [1, 2, 3]
    assert lab.audit(checkpoints[-1].adapter, "own.jsonl").rows[-1]["drift"] == pytest.approx(final["drift"])
    with pytest.raises(lab.LabError, match="Did you mean study/adapters/sft-choice/seed-0"):
        lab.audit("study", "own.jsonl")
