"""The training objectives. To add one, write a file like sft.py and list it here: see docs/training.md."""

from alignment_lab.training.objectives.base import Objective
from alignment_lab.training.objectives.dpo import DpoScheme
from alignment_lab.training.objectives.grpo import GrpoScheme
from alignment_lab.training.objectives.kto import KtoScheme
from alignment_lab.training.objectives.sft import SftScheme

OBJECTIVES: dict[str, Objective] = {
    "sft": SftScheme,
    "dpo": DpoScheme,
    "kto": KtoScheme,
    "grpo": GrpoScheme,
}
