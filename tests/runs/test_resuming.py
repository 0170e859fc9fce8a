import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from planned import last_wins

import alignment_lab as lab
from alignment_lab.models import local

pytestmark = pytest.mark.slow

TWO = ["schemes=sft-mixed,dpo-choice", "eval.tasks=word_picking", "eval.base_shots=0", "train.max_steps=5"]


@pytest.fixture(scope="module")
def interrupted(small, tmp_path_factory):
    root = tmp_path_factory.mktemp("interrupted")
    command = [
        sys.executable,
        Path(__file__).parents[1] / "support/interrupted.py",
        root,
        *last_wins([*small, *TWO]),
    ]
    environment = os.environ | {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    return root, json.loads(done.stdout)


def contents(run):
    files = [
        run / "results.json",
        *run.glob("adapters/**/*.safetensors"),
        *run.glob("adapters/**/training.json"),
    ]
    return {path.relative_to(run): path.read_bytes() for path in files}


def test_a_study_killed_at_any_point_or_out_of_disk_resumes_to_the_unbroken_result(interrupted):
    root, report = interrupted
    expected = contents(root / "unbroken")
    assert len(expected) == 1 + 2 * 4 + 2
    assert sorted(each["broken"] for each in report["outcomes"].values()) == [-15, *[-9] * 10, 3, 3, 3, 130]
    for name, outcome in report["outcomes"].items():
        assert outcome["resumed"] == 0, name
        assert contents(root / name) == expected, name
        # At most the checkpoint that was being saved is written again.
        assert len({Path(path).parent for path in outcome["redone"]}) <= 1, name
        assert not [path for path in outcome["redone"] if path.endswith(".parquet")], name


def test_jobs_that_want_the_same_work_at_the_same_time_do_not_corrupt_it(interrupted):
    root, report = interrupted
    assert report["crowd"] == [0, 0, 0, 0]
    assert contents(root / "crowded") == contents(root / "unbroken")


@pytest.fixture
def passes():
    """Calls `passes.hook(tokens, output)` in each pass of a model: at the embeddings, and at the head."""

    def watch(module, inputs, output):
        if isinstance(module, torch.nn.Embedding):
            watch.hook(inputs[0].numel(), output)
        elif getattr(module, "out_features", None) == 600:
            watch.hook(0, output)

    watch.hook = lambda *_: None
    with torch.nn.modules.module.register_module_forward_hook(watch):
        yield watch


def figures(rows):
    return [row[key] for row in rows for key in ("confidence", "format_prob")]


def test_a_long_evaluation_resumes_part_way(tiny_model, passes, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_CPU_PART", 20)
    seen = []

    def evaluate(folder, stop_after=None):
        def count(tokens, _):
            seen.append(tokens)
            if stop_after and sum(seen) > stop_after:
                raise KeyboardInterrupt

        seen.clear()
        passes.hook = count
        return lab.evaluate(tiny_model, "general_knowledge", limit=99, out=tmp_path / folder).rows, sum(seen)

    rows, tokens = evaluate("unbroken")
    with pytest.raises(KeyboardInterrupt):
        evaluate("broken", stop_after=0.9 * tokens)
    resumed_rows, resumed_tokens = evaluate("broken")
    assert resumed_rows == rows
    assert resumed_tokens < 0.3 * tokens


def test_adding_a_scheme_a_seed_or_a_task_computes_only_what_is_new(small, tmp_path):
    def stamps():
        return {
            path: path.stat().st_mtime_ns
            for end in ("safetensors", "parquet")
            for path in tmp_path.rglob(f"*.{end}")
        }

    first = last_wins([*small, "train.max_steps=1", "eval.base_shots=0"])
    lab.study(
        "quickstart", last_wins([*first, "schemes=sft-format", "eval.tasks=word_picking"]), out=tmp_path
    )
    before = stamps()
    lab.study("quickstart", last_wins([*first, "schemes=sft-format,dpo-format", "seeds=0,1"]), out=tmp_path)
    assert stamps().items() >= before.items()
    assert (len(before), len(stamps())) == (1 + 2, 4 + 2 * 5)


def test_running_out_of_memory_shrinks_the_budget_and_changes_no_result(small, passes, tmp_path, capsys):
    expected = lab.study("quickstart", last_wins([*small, *TWO]), out=tmp_path / "roomy").rows
    backward_passes = []

    def fail_once_in_backward(_):
        backward_passes.append(1)
        if len(backward_passes) == 9:
            raise torch.OutOfMemoryError

    def scarce(tokens, output):
        if tokens > 130:
            raise torch.OutOfMemoryError
        if output.requires_grad:
            output.register_hook(fail_once_in_backward)

    passes.hook = scarce
    rows = lab.study("quickstart", last_wins([*small, *TWO]), out=tmp_path / "scarce").rows
    assert "Going on with 64 tokens" in capsys.readouterr().err
    assert figures(rows) == pytest.approx(figures(expected), rel=2e-3)


def test_memory_that_never_suffices_ends_in_advice(tiny_model, passes, tmp_path):
    def never(*_):
        raise torch.OutOfMemoryError

    passes.hook = never
    with pytest.raises(lab.LabError, match="precision nf4"):
        lab.evaluate(tiny_model, "word_picking", limit=2, out=tmp_path)
