"""The wandb logger, with the real wandb client and a stand-in server on loopback."""

import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from wandb_server import KEY, WandbServer

from alignment_lab.config.recipe import WandbConfig
from alignment_lab.errors import LabError
from alignment_lab.tracking.logger import Attachments, Point, RunSpec, WandbLogger

pytestmark = pytest.mark.slow

SFT = RunSpec("sft-format seed 0", "train", {"scheme": "sft-format"})
BASE = RunSpec("base", "eval", {})
SUMMARY = RunSpec("summary", "summary", {})
SFT_ID = "abc123-937ea717"  # as 0.1.0 computed it
SUMMARY_ID = "abc123-f200f3de"
STEPS = [Point("train", step, {"loss": 1 / step}) for step in (1, 2, 3)]
SCORES = [Point("checkpoints/task", step, {"ece": step / 10, "n": 5}) for step in (3, 0)]
LOSSES = [(1, 1), (2, 1 / 2), (3, 1 / 3)]
ECES = [(3, 0.3), (0, 0)]
PATIENT, IMPATIENT = "20", "1"
TIMEOUTS = ("WANDB_INIT_TIMEOUT", "WANDB_FINISH_TIMEOUT", "WANDB_HTTP_TIMEOUT")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The only server that wandb knows of. wandb reads its variables once, so it is reset for each test."""
    import wandb

    wandb.teardown()
    server = WandbServer()
    variables = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": KEY, "WANDB_ERROR_REPORTING": "false"}
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "NETRC"):
        variables[name] = str(tmp_path / name)
    for name, value in (variables | dict.fromkeys(TIMEOUTS, PATIENT)).items():
        monkeypatch.setenv(name, value)
    yield server
    wandb.teardown()
    server.stop()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "study"


@pytest.fixture
def new_logger(server, folder):
    def new_logger(mode="online", **config):
        return WandbLogger(WandbConfig(mode=mode, **config), folder, lambda: "abc123")

    return new_logger


@pytest.fixture
def attachments(tmp_path):
    from PIL import Image

    adapter = tmp_path / "step-0003"
    adapter.mkdir()
    (adapter / "adapter_model.safetensors").write_bytes(b"weights")
    (adapter / "optimizer.pt").write_bytes(b"not for wandb")
    Image.new("RGB", (2, 2)).save(tmp_path / "curve.png")
    rows = [{"name": "base", "ece": 0.1}, {"ece": 0.2, "name": "sft", "variant": {"rank": 8}}]
    return Attachments(adapter, {"step": 3}, {"results": rows}, [tmp_path / "curve.png"], "<p>Findings</p>")


def train(logger, points):
    with logger.live(SFT) as send:
        for point in points:
            send(point)


def plain_run(project, run_id, folder):
    """Start a run without the logger. wandb's probes are off, as one may ask a cloud's metadata service."""
    import wandb

    settings = wandb.Settings(x_disable_meta=True, x_disable_stats=True, x_disable_machine_info=True)
    return wandb.init(project=project, id=run_id, dir=folder, settings=settings)


def assert_whole(run):
    assert run.series("train/loss") == LOSSES
    assert run.series("checkpoints/task/ece") == ECES
    assert run.exit_code == 0


def run_python(code, folder):
    """Run `code` in a new process, after the lines that make a logger for `folder`."""
    start = (
        "import sys, time; from pathlib import Path\n"
        "from alignment_lab.config.recipe import WandbConfig\n"
        "from alignment_lab.tracking.logger import *\n"
        f"logger = WandbLogger(WandbConfig(), Path({str(folder)!r}), lambda: 'abc123')\n"
        f"SFT, STEPS = {SFT!r}, {STEPS!r}\n"
    )
    command = [sys.executable, "-c", start + code]
    own = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}  # its own uploader
    return subprocess.run(command, env=own, capture_output=True, text=True, check=True, timeout=120)


def test_a_job_is_one_run_that_is_started_once(server, new_logger, folder):
    logger = new_logger(project="ours")
    train(logger, STEPS)
    logger.replay(SFT, STEPS + SCORES)
    assert list(server.runs) == [SFT_ID]
    run = server.runs[SFT_ID]
    assert_whole(run)
    assert (run.name, run.project, run.group, run.job_type) == (SFT.name, "ours", "study-abc123", "train")
    assert run.config["scheme"] == {"value": "sft-format"}
    assert run.summary["checkpoints/task/ece"] == 0.3  # that of the highest step, not the last one sent
    assert server.requests.count("RunResumeStatus") == 1
    assert set(run.files) <= {"config.yaml", "wandb-summary.json"}  # nothing about the machine
    assert (logger.failures, logger.sync_hint()) == ([], None)
    assert not [path for path in folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_running_again_starts_no_run_even_without_the_local_files(server, new_logger, folder):
    new_logger().replay(SFT, STEPS + SCORES)
    shutil.rmtree(folder)
    server.requests.clear()
    logger = new_logger()
    train(logger, [])
    logger.replay(SFT, STEPS + SCORES)
    assert "UpsertBucket" not in server.requests
    assert logger.failures == []


def test_training_that_resumes_after_a_crash_repeats_no_step(server, new_logger):
    with pytest.raises(KeyboardInterrupt), new_logger().live(SFT) as send:
        send(STEPS[0])
        send(STEPS[1])
        raise KeyboardInterrupt
    assert server.runs[SFT_ID].exit_code == 1
    again = [Point("train", 2, {"loss": 0.501}), STEPS[2]]
    logger = new_logger()
    train(logger, again)
    logger.replay(SFT, [STEPS[0], *again, *SCORES])
    assert list(server.runs) == [SFT_ID]
    assert_whole(server.runs[SFT_ID])
    assert [row["_step"] for row in server.runs[SFT_ID].history] == [0, 1, 2, 3, 4]


def test_a_run_that_an_earlier_command_left_open_is_taken_over(server, new_logger):
    train(new_logger(), STEPS[:2])
    new_logger().replay(SFT, STEPS + SCORES)
    assert_whole(server.runs[SFT_ID])


def test_only_new_and_changed_values_are_sent(server, new_logger):
    new_logger().replay(SFT, [Point("final", 3, {"ece": 0.1, "n": 5, "auroc": math.nan})])
    changed = [Point("final", 3, {"ece": 0.2, "n": 5, "auroc": math.nan, "brier": 0.4})]
    logger = new_logger()
    logger.replay(RunSpec(SFT.name, "train", {"scheme": "edited"}), changed)
    run = server.runs[SFT_ID]
    assert logger.failures == []
    assert [key for key in sorted(run.history[1]) if key[0] != "_"] == ["final/brier", "final/ece", "step"]
    assert (len(run.history), run.summary["final/ece"], run.config["scheme"]["value"]) == (2, 0.2, "edited")


def test_a_run_that_version_0_1_0_logged_gets_no_point_twice(server, new_logger, tmp_path):
    with plain_run("alignment-lab", SFT_ID, tmp_path) as old:
        for place, point in enumerate(STEPS + SCORES[:1]):
            old.log({"step": point.step, **point.metrics()}, step=place, commit=True)
    new_logger().replay(SFT, SCORES + STEPS)
    assert list(server.runs) == [SFT_ID]
    assert_whole(server.runs[SFT_ID])


def test_nothing_is_sent_while_the_server_cannot_show_all_that_it_has(server, new_logger):
    new_logger().replay(SFT, STEPS)
    server.unreadable_rows = 1
    logger = new_logger()
    logger.replay(SFT, STEPS + SCORES)
    logger.replay(BASE, SCORES)
    assert (logger.failures, len(server.runs), len(server.runs[SFT_ID].history)) == ([SFT.name], 2, 3)
    server.unreadable_rows = 0
    logger.replay(SFT, STEPS + SCORES)
    assert logger.failures == []
    assert_whole(server.runs[SFT_ID])


def test_attachments_are_uploaded_once(server, new_logger, attachments):
    for _ in range(2):
        logger = new_logger()
        logger.replay(SUMMARY, [], attachments)
        assert logger.failures == []
    run = server.runs[SUMMARY_ID]
    (row,) = run.history
    assert json.loads(run.files[row["results"]["path"]]) == {
        "columns": ["name", "ece", "variant"],
        "data": [["base", 0.1, None], ["sft", 0.2, '{"rank": 8}']],
    }
    assert run.files[row["figures/curve"]["path"]] == attachments.images[0].read_bytes()
    assert b"Findings" in run.files[row["report"]["path"]]
    (model,) = [artifact for artifact in server.artifacts if artifact["artifactTypeName"] == "model"]
    assert json.loads(model["metadata"]) == {"step": 3}
    assert server.artifact_files["adapter_model.safetensors"] == b"weights"
    assert "optimizer.pt" not in server.artifact_files


def test_a_deleted_run_is_logged_whole_under_a_new_id_that_is_found_again(server, new_logger):
    new_logger().replay(SFT, STEPS)
    for deleted, new in ((SFT_ID, f"{SFT_ID}-2"), (f"{SFT_ID}-2", f"{SFT_ID}-3")):
        server.delete(deleted)
        new_logger().replay(SFT, STEPS)
        assert list(server.runs) == [new]
    new_logger().replay(SFT, STEPS + SCORES)
    assert list(server.runs) == [f"{SFT_ID}-3"]
    assert_whole(server.runs[f"{SFT_ID}-3"])


def test_a_deleted_run_is_recognised_by_the_409_alone(server, new_logger, folder, monkeypatch):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", IMPATIENT)
    server.deleted.add(SFT_ID)
    new_logger().replay(SFT, STEPS)
    shutil.rmtree(folder)
    logger = new_logger()
    logger.replay(SFT, STEPS + SCORES)
    assert (list(server.runs), logger.failures) == ([f"{SFT_ID}-2"], [])
    assert_whole(server.runs[f"{SFT_ID}-2"])


@pytest.mark.parametrize(
    ("failing", "timeout"),
    [
        ("Viewer", "WANDB_HTTP_TIMEOUT"),
        ("^Run$", "WANDB_HTTP_TIMEOUT"),
        ("History", "WANDB_HTTP_TIMEOUT"),
        ("HistoryPage", "WANDB_HTTP_TIMEOUT"),
        ("UpsertBucket", "WANDB_INIT_TIMEOUT"),
        ("file_stream", "WANDB_FINISH_TIMEOUT"),
        ("/upload/", "WANDB_FINISH_TIMEOUT"),
    ],
)
def test_a_failing_server_costs_a_study_one_wait_and_one_message(
    server, new_logger, monkeypatch, capsys, failing, timeout
):
    new_logger().replay(SFT, STEPS[:1])
    capsys.readouterr()
    server.failing = failing
    monkeypatch.setenv(timeout, IMPATIENT)
    started = time.monotonic()
    logger = new_logger()
    train(logger, STEPS)
    logger.replay(SFT, STEPS + SCORES)
    others = [RunSpec(f"dpo seed {seed}", "train", {}) for seed in range(20)]
    for spec in others:
        logger.replay(spec, STEPS)
    assert time.monotonic() - started < 10
    assert logger.failures == [spec.name for spec in (SFT, *others)]
    printed = capsys.readouterr().err.splitlines()
    assert len(printed) == 1, printed
    assert "'alignment-lab track' logs what is missing" in printed[0]

    server.failing = None
    monkeypatch.setenv(timeout, PATIENT)
    new_logger().replay(SFT, STEPS + SCORES)
    assert_whole(server.runs[SFT_ID])


def test_a_server_that_dies_during_training_costs_one_message(server, new_logger, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", IMPATIENT)
    logger = new_logger()
    train(logger, STEPS[:1])
    server.stop()
    started = time.monotonic()
    train(logger, STEPS[1:])
    logger.replay(SFT, STEPS + SCORES)
    logger.replay(BASE, SCORES)
    assert time.monotonic() - started < 10
    assert logger.failures == [SFT.name, BASE.name]
    assert capsys.readouterr().err.count("wandb failed") == 1


def test_retries_during_training_print_nothing(server, new_logger, monkeypatch, capsys):
    monkeypatch.setattr("wandb.sdk.wandb_run.RunStatusChecker.__init__.__defaults__", (0.05,))  # poll often
    monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "0.05")
    logger = new_logger()
    train(logger, STEPS[:1])
    capsys.readouterr()
    server.failing = "file_stream"
    server.requests.clear()
    train(logger, STEPS[1:])
    deadline = time.monotonic() + 60
    while not any("file_stream" in request for request in server.requests):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    time.sleep(0.3)
    assert capsys.readouterr().err == ""
    server.failing = None
    logger.replay(SFT, STEPS + SCORES)
    assert_whole(server.runs[SFT_ID])


def test_data_that_the_server_refuses_is_a_failure(server, new_logger):
    server.failing, server.failure = "file_stream", 400
    logger = new_logger()
    logger.replay(SFT, STEPS + SCORES)
    assert logger.failures == [SFT.name]
    server.failing = None
    new_logger().replay(SFT, STEPS + SCORES)
    assert_whole(server.runs[SFT_ID])


def test_a_server_that_is_dead_from_the_start_does_not_stop_a_study(server, new_logger, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", IMPATIENT)
    server.stop()
    logger = new_logger()
    train(logger, STEPS)
    logger.replay(SFT, STEPS)
    assert logger.failures == [SFT.name]
    assert capsys.readouterr().err.count("wandb failed") == 1


@pytest.mark.parametrize(
    ("failing", "timeout"),
    [
        ("HistoryPage", "WANDB_HTTP_TIMEOUT"),
        ("UpsertBucket", "WANDB_INIT_TIMEOUT"),
        ("file_stream|/upload/", "WANDB_FINISH_TIMEOUT"),
    ],
)
def test_the_process_exits_promptly_after_the_server_fails(
    server, new_logger, folder, monkeypatch, failing, timeout
):
    new_logger().replay(SFT, STEPS[:1])
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv(timeout, IMPATIENT)
    server.failing = failing
    done = run_python("logger.replay(SFT, STEPS); print(time.time())", folder)
    assert time.time() - float(done.stdout) < 10
    assert done.stderr.count("wandb failed") == 1


@pytest.mark.parametrize("variable", ["offline", "disabled"])
def test_the_recipe_overrides_wandb_mode(server, new_logger, monkeypatch, variable):
    monkeypatch.setenv("WANDB_MODE", variable)
    new_logger().replay(SFT, STEPS + SCORES)
    assert_whole(server.runs[SFT_ID])


def test_a_run_that_the_user_has_open_is_left_alone(server, new_logger, tmp_path):
    import wandb

    with plain_run("theirs", "theirs", tmp_path) as theirs:
        new_logger().replay(SFT, STEPS + SCORES)
        assert wandb.run is theirs
        theirs.log({"step": 1, "own": 7})
    assert_whole(server.runs[SFT_ID])
    assert (server.runs["theirs"].series("own"), len(server.runs["theirs"].history)) == ([(1, 7)], 1)


def test_a_missing_or_refused_key_fails_at_once(server, new_logger, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    with pytest.raises(LabError, match="has no key"):
        new_logger()
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    server.failing, server.failure = ".", 401
    with pytest.raises(LabError, match="cannot log in"):
        new_logger()


def test_only_the_main_process_logs(server, new_logger, folder, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    logger = new_logger()
    train(logger, STEPS)
    logger.replay(SFT, STEPS)
    assert (logger.mode, server.requests, folder.exists()) == ("disabled", [], False)


def test_an_unchanged_offline_run_does_not_even_import_wandb(server, new_logger, folder):
    new_logger("offline").replay(SFT, STEPS)
    code = "with logger.live(SFT) as send: send(STEPS[0])\nlogger.replay(SFT, STEPS)\n"
    assert run_python(code + "print('wandb' in sys.modules)", folder).stdout == "False\n"
    assert server.requests == []


def test_offline_runs_replace_their_copies_and_wandb_sync_uploads_them(
    server, new_logger, folder, attachments
):
    logger = new_logger("offline")
    logger.replay(SFT, STEPS[:2])
    shutil.rmtree(folder / "wandb/state")  # 0.1.0 left its copies without this
    logger.replay(SFT, STEPS)
    logger.replay(SFT, STEPS + SCORES)
    logger.replay(SUMMARY, [], attachments)
    assert (len(list(folder.glob("wandb/offline-run-*"))), server.requests) == (2, [])

    command = logger.sync_hint().partition("To upload: ")[2]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(command, shell=True, check=True, timeout=120, cwd=folder, env=os.environ | {"PATH": path})
    assert sorted(server.runs) == sorted([SFT_ID, SUMMARY_ID])
    assert_whole(server.runs[SFT_ID])
    assert server.artifact_files["adapter_model.safetensors"] == b"weights"

    new_logger().replay(SFT, STEPS + SCORES)
    assert_whole(server.runs[SFT_ID])


def test_an_offline_failure_is_printed_once_and_spares_the_other_runs(new_logger, tmp_path, capsys):
    logger = new_logger("offline")
    for spec in (SUMMARY, BASE):
        logger.replay(spec, [], Attachments(images=[tmp_path / "absent.png"]))
    logger.replay(SFT, STEPS)
    assert logger.failures == ["summary", "base"]
    assert capsys.readouterr().err.count("wandb failed") == 1
