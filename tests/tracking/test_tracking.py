import json
import shutil
import socket
import struct
from types import SimpleNamespace

import pytest
from fine_tunes import load, random_adapter, save_checkpoint, write_exam
from made_up import MadeUp
from planned import last_wins
from wandb.proto.wandb_internal_pb2 import Record

import alignment_lab as lab

pytestmark = pytest.mark.slow

BLOCK, HEADER = 32768, 7
KEY = "0123456789abcdef" * 2 + "01234567"
SETTING = "word_picking/0shot-paren-plain"


@pytest.fixture(scope="module", autouse=True)
def staging(tmp_path_factory):
    """wandb stages its tables outside the run directory."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        yield


@pytest.fixture
def fresh_environment(monkeypatch):
    """wandb reads its variables once in a process."""
    import wandb

    wandb.teardown()
    yield monkeypatch
    wandb.teardown()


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
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def offline_runs(folder):
    runs = {}
    for path in folder.glob("wandb/offline-run-*/*.wandb"):
        found = list(records(path))

        def of_kind(kind, found=found):
            return [getattr(record, kind) for record in found if record.HasField(kind)]

        run = of_kind("run")[0]
        assert run.display_name not in runs
        runs[run.display_name] = SimpleNamespace(
            files=path.parent / "files",
            place=(run.entity, run.project, run.run_group, *run.tags),
            config=values(run.config.update),
            history=[values(each.item) for each in of_kind("history")],
            summary=values(item for each in of_kind("summary") for item in each.update),
            axes={each.step_metric for each in of_kind("metric")},
            models=[each for each in of_kind("artifact") if each.type == "model"],
        )
    return runs


def series(run, key):
    return [(point["step"], point[key]) for point in run.history if key in point]


def media(run, key):
    return run.files / run.history[-1][f"{key}.path"]


def curves(runs):
    return {
        name: [{key: value for key, value in point.items() if key[0] != "_"} for point in run.history]
        for name, run in runs.items()
        if name != "summary"
    }


@pytest.fixture(scope="module")
def overrides(small):
    return last_wins(
        [*small, "wandb.mode=offline", "schemes=sft-choice,dpo-format", "eval.tasks=word_picking"]
    )


@pytest.fixture(scope="module")
def tracked(overrides, tmp_path_factory):
    out = tmp_path_factory.mktemp("tracked")
    lab.train("quickstart", overrides, scheme="sft-choice", out=out)
    return lab.study("quickstart", overrides, out=out)


def test_each_scheme_is_one_offline_run_with_the_figures_of_the_run_directory(tracked):
    runs, changes = offline_runs(tracked.out), lab.compare(tracked.out).rows
    assert sorted(runs) == ["base", "dpo-format seed 0", "sft-choice seed 0", "summary"]
    assert len({run.place for run in runs.values()}) == 1
    for scheme in ("sft-choice", "dpo-format"):
        run = runs[f"{scheme} seed 0"]
        log = json.loads((tracked.out / "adapters" / scheme / "seed-0/training.json").read_text())["log"]
        assert series(run, "train/loss") == [(entry["step"], entry["loss"]) for entry in log]
        *early, final = (row for row in tracked.rows if row["scheme"] == scheme)
        steps, errors = zip(*series(run, f"checkpoints/{SETTING}/ece"), strict=True)
        assert steps == (0, 1, 2, 3)
        assert errors[:3] == pytest.approx([early[0]["base"]["ece"], *(row["ece"] for row in early)])
        assert {n for _, n in series(run, f"checkpoints/{SETTING}/n")} == {5}
        for metric in ("accuracy", "confidence", "ece", "format_prob", "n"):
            assert run.summary[f"final/{SETTING}/{metric}"] == final[metric]
        change = next(row for row in changes if row["scheme"] == scheme)
        assert run.summary[f"change/{SETTING}/from-0shot/drift"] == change["drift"]
        assert (run.config["scheme"], run.config["train"]["max_steps"]) == (scheme, 3)
        assert ("step" in run.axes, run.models) == (True, [])


def test_the_summary_run_holds_the_tables_the_figures_and_the_report(tracked):
    summary = offline_runs(tracked.out)["summary"]
    finals = [row for row in tracked.rows if row["final"]]
    for name, rows in (("results", finals), ("changes", lab.compare(tracked.out).rows)):
        table = json.loads(media(summary, name).read_text())
        assert [cells[table["columns"].index("ece")] for cells in table["data"]] == [
            row["ece"] for row in rows
        ]
    figures = list(tracked.out.glob("figures/*.png"))
    assert len(figures) == 4
    for path in figures:
        assert media(summary, f"figures/{path.stem}").read_bytes() == path.read_bytes()
    assert media(summary, "report").read_text()[:2000] == tracked.report.read_text()[:2000]


def test_running_again_changes_nothing_and_track_rebuilds_what_is_lost(tracked, overrides, tmp_path):
    out = shutil.copytree(tracked.out, tmp_path / tracked.out.name)
    before = offline_runs(out)
    lab.study("quickstart", overrides, out=out)
    assert offline_runs(out) == before
    shutil.rmtree(out / "wandb")
    assert sorted(lab.track(out, adapters=True)) == sorted(before)
    rebuilt = offline_runs(out)
    assert curves(rebuilt) == curves(before)
    (artifact,) = rebuilt["sft-choice seed 0"].models
    files = {entry.path: entry.size for entry in artifact.manifest.contents}
    adapter = out / "adapters/sft-choice/seed-0/step-0003"
    assert files == {name: (adapter / name).stat().st_size for name in files}
    assert sorted(files) == ["adapter_config.json", "adapter_model.safetensors", "adapter_training.json"]


def test_the_usual_variables_work_and_neither_keys_nor_questions_leave(tmp_path, fresh_environment):
    made = MadeUp(tmp_path / "run", text="Confidential").base().scheme("sft-choice", 3)
    variables = {"ENTITY": "us", "PROJECT": "ours", "RUN_GROUP": "week-3", "TAGS": "a,b", "API_KEY": KEY}
    for name, value in (variables | {"DIR": str(tmp_path / "elsewhere")}).items():
        fresh_environment.setenv(f"WANDB_{name}", value)
    fresh_environment.setenv("HF_TOKEN", f"hf_{KEY}")

    def holding(text, folder):
        return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]

    lab.track(made.path)
    runs = offline_runs(tmp_path / "elsewhere")
    assert [run.place for run in runs.values()] == [("us", "ours", "week-3", "a", "b")] * 3
    assert holding(KEY, tmp_path) == holding("Confidential", tmp_path / "elsewhere") == []
    assert "Confidential" in (made.path / "report.html").read_text()
    lab.track(made.path, questions=True)
    assert "Confidential" in media(offline_runs(tmp_path / "elsewhere")["summary"], "report").read_text()


def test_offline_never_calls_its_server_even_with_a_key(tmp_path, fresh_environment):
    import wandb

    made = MadeUp(tmp_path, n=20).base()
    with socket.create_server(("127.0.0.1", 0)) as server:
        for name in ("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"):
            fresh_environment.setenv(name, f"http://127.0.0.1:{server.getsockname()[1]}")
        fresh_environment.setenv("WANDB_API_KEY", KEY)
        fresh_environment.delenv("WANDB_ERROR_REPORTING")
        lab.track(made.path)
        wandb.teardown()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_online_without_a_key_fails_before_a_model_loads(tmp_path, fresh_environment):
    fresh_environment.setenv("NETRC", str(tmp_path / "none"))
    with pytest.raises(lab.LabError, match="Run 'wandb login'"):
        lab.study("quickstart", ["wandb.mode=online", "model.name=./absent"], out=tmp_path)


def test_a_wandb_failure_costs_no_training_and_track_makes_up_for_it(overrides, tmp_path, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr("wandb.init", lambda **_: 1 / 0)
        assert len(lab.train("quickstart", overrides, scheme="sft-format", out=tmp_path)) == 3
        with pytest.raises(lab.LabError, match="wandb failed for sft-format seed 0"):
            lab.track(tmp_path)
    lab.track(tmp_path)
    (run,) = offline_runs(tmp_path).values()
    assert len(series(run, "train/loss")) == 3


def test_an_audit_is_one_run_with_the_trainers_loss_and_the_change_at_each_step(tiny_model, tmp_path):
    for step in (2, 4):
        save_checkpoint(random_adapter(load(tiny_model), seed=step), tmp_path / "tuned", step)
    audit = lab.audit(
        tmp_path / "tuned", write_exam(tmp_path / "exam.csv"), locate=True, out=tmp_path / "run"
    )
    runs = offline_runs(audit.out)
    assert sorted(runs) == ["summary", "tuned"]
    assert series(runs["tuned"], "train/loss") == [(step, 1 / step) for step in (1, 2, 3, 4)]
    for key in ("overconfidence_change", "drift", "temperature"):
        expected = [(row["step"], row[key]) for row in audit.rows[:3]]
        assert series(runs["tuned"], f"audit/exam/0shot-paren-plain/{key}") == expected
    removed = runs["tuned"].summary["audit/exam/0shot-paren-plain/drift_removed/layer_0"]
    assert removed == audit.rows[3]["drift_removed"]

    shutil.rmtree(audit.out / "wandb")
    assert lab.track(audit.out) == ["tuned", "summary"]
    assert curves(offline_runs(audit.out)) == curves(runs)
