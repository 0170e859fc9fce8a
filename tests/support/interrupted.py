"""Run by test_resuming.py: interrupts one study in many ways, and prints each outcome as JSON.

Every study is a fork of this process, which saves importing the libraries each time.
"""

import json
import os
import random
import resource
import signal
import sys
from multiprocessing import get_context
from pathlib import Path

import torch
from planned import last_wins

import alignment_lab as lab
import alignment_lab.commands.train
import alignment_lab.report.drawing
import alignment_lab.report.results
import alignment_lab.studies.scoring
import alignment_lab.training.trainers
from alignment_lab.models import local

ROOT, OVERRIDES = Path(sys.argv[1]), sys.argv[2:]
SIGNALS = [signal.SIGKILL] * 10 + [signal.SIGTERM, signal.SIGINT]
FULL_DISK_AT = [3_000, 15_000, 60_000]  # bytes in one file: predictions, then an adapter, then the optimiser


def study(out, kill_at=None, how=None, disk=None, more=()):
    """Counts each change to the run directory, and dies just before change number `kill_at`."""
    changes = 0

    def watch(event, arguments):
        nonlocal changes
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.remove", "os.rmdir")) and str(out) in str(arguments[0]):
            changes += 1
            if changes == kill_at:
                os.kill(os.getpid(), how)
        if event == "os.rename" and str(arguments[1]).endswith("results.json"):
            (ROOT / f"{out.name}.changes").write_text(str(changes))

    sys.addaudithook(watch)
    if disk:
        resource.setrlimit(resource.RLIMIT_FSIZE, (disk, disk))
    try:
        lab.study("quickstart", last_wins([*OVERRIDES, *more]), out=out)
    except lab.LabError as error:
        sys.exit(3 if "Cannot write" in str(error) else str(error))
    except KeyboardInterrupt:
        sys.exit(130)


def together(*calls):
    jobs = [get_context("fork").Process(target=study, args=[ROOT / name], kwargs=how) for name, how in calls]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    return [job.exitcode for job in jobs]


def stamps(name):
    kept = [*(ROOT / name).glob("predictions/**/[!.]*.parquet"), *(ROOT / name).glob("adapters/*/*/step-*/*")]
    return {str(path): path.stat().st_mtime_ns for path in kept}


def main():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it for its background jobs.
    torch.set_num_threads(1)
    local._CPU_PART = 5
    assert together(("unbroken", {})) == [0]
    total = int((ROOT / "unbroken.changes").read_text())
    rng = random.Random(0)
    points = [
        rng.randrange(total * i // len(SIGNALS), total * (i + 1) // len(SIGNALS)) + 1
        for i in range(len(SIGNALS))
    ]
    ways = {
        f"kill-{at}": {"kill_at": at, "how": how}
        for at, how in zip(rng.sample(points, len(points)), SIGNALS, strict=True)
    }
    ways |= {f"disk-{size}": {"disk": size} for size in FULL_DISK_AT}
    outcomes, names = {}, list(ways)
    for pair in (names[at : at + 2] for at in range(0, len(names), 2)):
        broken = together(*((name, ways[name]) for name in pair))
        before = {name: stamps(name) for name in pair}
        resumed = together(*((name, {}) for name in pair))
        for name, first, second in zip(pair, broken, resumed, strict=True):
            after = stamps(name)
            redone = [path for path, stamp in before[name].items() if after.get(path, stamp) != stamp]
            outcomes[name] = {"broken": first, "resumed": second, "redone": redone}
    crowd = together(("crowded", {}), ("crowded", {}), ("crowded", {"more": ["schemes=dpo-choice"]}))
    print(json.dumps({"outcomes": outcomes, "crowd": crowd + together(("crowded", {}))}))


if __name__ == "__main__":
    main()
