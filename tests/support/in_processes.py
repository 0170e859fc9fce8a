"""Run by test_processes.py, alone and under torchrun: a study, and the gradient of each job's first step."""

import sys
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import alignment_lab as lab
from alignment_lab import distributed


def run(out, overrides):
    gradients = []

    def keep(optimizer, *_):
        if not optimizer.state:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            gradients.append(torch.cat([weight.grad.flatten() for weight in weights]))

    with register_optimizer_step_pre_hook(keep):
        lab.study("quickstart", overrides, out=out)
    torch.save(gradients, out / f"gradients-{distributed.rank()}.pt")


if __name__ == "__main__":
    run(Path(sys.argv[1]), sys.argv[2:])
