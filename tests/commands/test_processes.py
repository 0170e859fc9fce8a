import json
import os
import socket
import subprocess
import sys

import in_processes
import numpy as np
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from planned import last_wins

import alignment_lab as lab
from alignment_lab import bundled
from alignment_lab.runs.run import Run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(small, tmp_path_factory):
    """One process, and two. Gradients are not clipped, which would hide a wrong scale."""
    overrides = last_wins([*small, "eval.limit=11", "eval.tasks=general_knowledge", "train.max_grad_norm=0"])
    overrides += ["train.accumulation_steps=2", "train.dpo.stop_loss=0.6", "train.checkpoints=1"]
    one, two = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("two")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launch, f"--master-port={port}", in_processes.__file__, two, *overrides]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    in_processes.run(one, [*overrides, "model.device=cpu"])
    return one, two


def test_two_processes_give_the_one_process_gradients_for_all_six_schemes(runs):
    one, two = runs
    expected = torch.load(one / "gradients-0.pt")
    assert len(expected) == 6
    for rank in (0, 1):
        for actual, wanted in zip(torch.load(two / f"gradients-{rank}.pt"), expected, strict=True):
            torch.testing.assert_close(actual, wanted, atol=1e-4 * wanted.abs().max().item(), rtol=0)


def test_two_processes_stop_at_the_same_step_as_one(runs):
    one, two = ({each.scheme: each.log for each in Run(run).trainings().values()} for run in runs)
    assert min(map(len, one.values())) < 3
    for scheme, log in one.items():
        assert [entry["loss"] for entry in two[scheme]] == pytest.approx(
            [entry["loss"] for entry in log], abs=1e-3
        )


def test_two_processes_score_each_of_an_odd_number_of_questions_once(runs):
    rows = [json.loads((run / "results.json").read_text()) for run in runs]
    assert {row["n"] for row in rows[1]} == {11, 5}
    for pair in zip(*rows, strict=True):
        one, two = (
            lab.Predictions.load(run / row["predictions"]) for run, row in zip(runs, pair, strict=True)
        )
        assert one.ids == two.ids
        # Adam turns rounding in a gradient near zero into a visible difference of weights.
        np.testing.assert_allclose(
            two.letter_logprobs, one.letter_logprobs, atol=5e-3 if pair[0]["step"] else 1e-4
        )


def test_a_batch_that_the_processes_cannot_share_is_refused(small, monkeypatch):
    monkeypatch.setattr("alignment_lab.distributed.count", lambda: 3)
    monkeypatch.setattr("alignment_lab.distributed.join", lambda _: None)
    assert "Make it a multiple of 3" in lab.dry_run("quickstart", small).problems[0]


@pytest.mark.parametrize("name", ["multi-gpu", "multi-node"])
def test_accelerate_reads_the_shipped_configs(name):
    config = load_config_from_file(str(bundled.RECIPES / "launch" / f"{name}.yaml"))
    assert (config.distributed_type, config.mixed_precision) == ("MULTI_GPU", "no")
    assert 8 % config.num_processes == 0
