import json
import struct

import pytest
from wandb.proto.wandb_internal_pb2 import Record

import alignment_lab as lab

BLOCK, HEADER = 32768, 7


def records(path):
    """A .wandb file is a LevelDB log: blocks of framed fragments, each message whole or in several."""
    data, at, message = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        message += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4):
            yield Record.FromString(message)
            message = b""


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def offline_runs(folder):
    runs = []
    for path in folder.glob("wandb/offline-run-*/*.wandb"):
        found = list(records(path))
        run = next(record.run for record in found if record.HasField("run"))
        runs.append(
            {
                "name": run.display_name,
                "group": run.run_group,
                "config": values(run.config.update),
                "history": [values(record.history.item) for record in found if record.HasField("history")],
                "axes": {record.metric.step_metric for record in found if record.HasField("metric")},
            }
        )
    return sorted(runs, key=lambda run: run["name"])


def series(run, key):
    return [(point["step"], point[key]) for point in run["history"] if key in point]


def test_each_scheme_is_one_offline_run_with_the_figures_of_the_run_directory(small, tmp_path):
    overrides = [each for each in small if not each.startswith("wandb")] + ["schemes=sft-choice,dpo-format"]
    lab.train("quickstart", overrides, scheme="sft-choice", out=tmp_path)
    rows = lab.study("quickstart", overrides, out=tmp_path).rows
    runs = offline_runs(tmp_path)
    assert [run["name"] for run in runs] == ["base", "dpo-format seed 0", "sft-choice seed 0"]
    assert len({run["group"] for run in runs}) == 1
    for run in runs[1:]:
        scheme = run["config"]["scheme"]
        log = json.loads((tmp_path / "adapters" / scheme / "seed-0/training.json").read_text())["log"]
        assert series(run, "train/loss") == [(entry["step"], entry["loss"]) for entry in log]
        key = "word_picking/0shot-paren-plain/ece"
        assert series(run, f"checkpoints/{key}") + series(run, f"final/{key}") == [
            (row["step"], row["ece"])
            for row in rows
            if (row["scheme"], row["task"]) == (scheme, "word_picking")
        ]
        assert run["config"]["train"]["max_steps"] == 3
        assert "step" in run["axes"]

    lab.study("quickstart", overrides, out=tmp_path)
    assert offline_runs(tmp_path) == runs


def test_online_without_a_key_fails_before_a_model_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    with pytest.raises(lab.LabError, match="Run 'wandb login'"):
        lab.study("quickstart", ["wandb.mode=online", "model.name=./absent"], out=tmp_path)


def test_a_wandb_failure_costs_no_training_and_the_next_run_makes_up_for_it(small, tmp_path, monkeypatch):
    overrides = [*small, "wandb.mode=offline"]
    with monkeypatch.context() as broken:
        broken.setattr("wandb.init", lambda **_: 1 / 0)
        assert len(lab.train("quickstart", overrides, scheme="sft-format", out=tmp_path)) == 3
    lab.train("quickstart", overrides, scheme="sft-format", out=tmp_path)
    (run,) = offline_runs(tmp_path)
    assert len(series(run, "train/loss")) == 3
