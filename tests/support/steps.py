"""Training a job for a few steps, and keeping the gradient of each."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file
from stand_ins import random_network
from torch.optim.optimizer import register_optimizer_step_pre_hook

from alignment_lab.models.budget import TokenBudget
from alignment_lab.training.trainers import JobTrainer


def answering_model(tokenizer, family="llama"):
    """A tiny random model that often says " (", a letter or its EOS, so that samples earn rewards."""
    model = random_network(family, tie_word_embeddings=False)
    likely = [tokenizer.encode(text)[0] for text in (" (", *"ABCD")] + [tokenizer.eos_token_id]
    model.get_input_embeddings().weight.data[:, 0] = 20
    model.get_output_embeddings().weight.data[:, 0] = 0
    model.get_output_embeddings().weight.data[likely, 0] = torch.tensor([2.1, 1.9, 1.9, 1.9, 1.9, 1.9])
    return model


@contextmanager
def recorded_gradients():
    """Yield a list that gets the whole gradient of each optimiser step, as one vector."""
    gradients = []

    def keep(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        gradients.append(torch.cat([weight.grad.flatten() for weight in weights]))

    with register_optimizer_step_pre_hook(keep):
        yield gradients


def assert_same_gradients(actual, expected, tolerance=2e-4):
    assert len(actual) == len(expected) > 0
    for one, other in zip(actual, expected, strict=True):
        assert other.abs().max() > 1e-5
        torch.testing.assert_close(one, other, atol=tolerance * other.abs().max().item(), rtol=0)


def train_job(model, tokenizer, job, folder=None, start=None, on_step=lambda entry: None, budget=2048):
    """Return the gradient of each step, the log, and the final adapter's weights."""
    with tempfile.TemporaryDirectory() as scratch, recorded_gradients() as gradients:
        folder = folder or Path(scratch)
        reached = JobTrainer(model, tokenizer, TokenBudget(budget), [job]).train(
            job, label=job.name, folder=folder, start=start, on_step=on_step, on_checkpoint=lambda *_: None
        )
        saved = list(folder.glob(f"step-{reached.steps[-1]:04d}/**/*.safetensors"))
        return (
            gradients,
            reached.log,
            {name: each for path in saved for name, each in load_file(path).items()},
        )


def run_in_two_processes(script, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [*launch, f"--master-port={port}", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
