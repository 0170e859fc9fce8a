import json
import os
import subprocess
import sys
import zipfile

import pytest
from parts import ROOT
from planned import last_wins

from alignment_lab.config.recipe import PAPER_SCHEMES

pytestmark = pytest.mark.slow


def test_the_wheel_holds_one_package_and_runs_the_quick_start_outside_the_checkout(small, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert {path.name for path in (tmp_path / "site").iterdir() if path.suffix != ".dist-info"} == {
        "alignment_lab"
    }

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True
        )

    assert str(tmp_path) in python("-c", "from alignment_lab.bundled import ROOT; print(ROOT)").stdout
    done = python(
        "-m", "alignment_lab", "study", "quickstart", *last_wins([*small, "wandb.mode=offline"]), "--json"
    )
    assert {row["scheme"] for row in json.loads(done.stdout)} == {"base", *PAPER_SCHEMES}
    noise = [
        line
        for line in done.stderr.splitlines()
        if not line.startswith(("[", "Loading ", "wandb ran offline"))
    ]
    assert noise == []
    python("-m", "alignment_lab", "copy", "mine")
    assert (tmp_path / "mine/data_gen/schemes/sft-format.yaml").is_file()


def test_make_passes_its_variables_to_the_command():
    command = [
        "make",
        "--dry-run",
        "--old-file=setup",
        "dpo-choice",
        "SET=seeds=[1,2] lora.r=4",
        "OUT=my runs",
    ]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert (
        'alignment-lab train "quickstart" seeds=[1,2] lora.r=4 --out "my runs" --scheme dpo-choice' in printed
    )
