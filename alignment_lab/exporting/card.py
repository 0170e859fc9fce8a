"""The model card of an export: all that a client needs in order to get calibrated probabilities."""

import re
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from alignment_lab.calibration.calibrator import WHOLE_TASK, Calibrator
from alignment_lab.config.wording import TOPIC
from alignment_lab.exporting.client_prompt import ClientPrompt
from alignment_lab.exporting.record import ExportRecord
from alignment_lab.questions.question import LETTERS

_TEMPLATE = Path(__file__).with_name("card.md.jinja")


@dataclass(frozen=True)
class Card:
    name: str
    hub_base: str | None
    """The base model's name, unless that is a path."""
    calibrator: Calibrator
    """The original one."""
    record: ExportRecord
    prompt: ClientPrompt
    loader: str
    """The transformers class that loads the model."""
    difference: float

    def text(self) -> str:
        meant_for = self.calibrator.meant_for
        example = self.prompt.text("{question}", ["{first option}", "{second option}", "{and so on}"])
        environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
        environment.filters["repr"] = repr
        return environment.from_string(_TEMPLATE.read_text("utf-8")).render(
            **vars(self),
            meant_for=meant_for,
            measured=self.calibrator.measured,
            example=example,
            fence="`" * max([3, *(len(run) + 1 for run in re.findall("`+", example))]),
            letters=list(zip(LETTERS, self.prompt.letter_tokens, self.prompt.letter_ids, strict=False)),
            header=meant_for.wording.header if TOPIC in meant_for.wording.header else None,
            by_subject=len(set(map(tuple, meant_for.demonstrations.values()))) > 1,
            caution=self.calibrator.fits[WHOLE_TASK].caution,
        )
