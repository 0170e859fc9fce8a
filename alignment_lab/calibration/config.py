"""The options of a calibration."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, NonNegativeInt

from alignment_lab.calibration.decisions import Share
from alignment_lab.calibration.methods import METHODS, UNDO
from alignment_lab.config.keywords import config_of
from alignment_lab.config.recipe import Distinct, Draws, NotEmpty
from alignment_lab.config.schema import Config, Several
from alignment_lab.errors import LabError, suggestion
from alignment_lab.eval.calibrated import NONE

_OF_THE_PAPER = ("examples", "orders", "draws")


def _known(method: str) -> str:
    if method not in METHODS:
        raise ValueError(f"'{method}' is not a calibration method. {suggestion(method, METHODS)}")
    return method


class CalibrationConfig(Config):
    methods: Annotated[Several[Annotated[str, AfterValidator(_known)]], NotEmpty, Distinct] | None = None
    examples: Annotated[int, Field(ge=1, le=64)] = 5
    orders: Annotated[int, Field(ge=1, le=5040)] = 120
    draws: Draws = 3
    per_subject: bool = False
    base_shots: NonNegativeInt | None = None
    labelled: str | None = None
    """What the labelled questions are called. Without any, the fit follows the paper's protocol."""
    coverage: Share | None = None
    max_error: Share | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Check the keywords of `calibrate`, and refuse any that would have no effect."""
        source = keywords.get("labelled")
        name = Path(source).name or str(source) if isinstance(source, str | Path) else "labelled questions"
        config = config_of(cls, {**keywords, "labelled": None if source is None else name}, "calibrate")
        if source is None and config.decides:
            raise LabError(
                "--coverage and --max-error are set on labelled questions. Give some with --labelled."
            )
        for option in _OF_THE_PAPER if source is not None else ():
            if option in config.model_fields_set and (option, config.draws) != ("draws", 1):
                raise LabError(
                    f"--{option} belongs to the paper's protocol, and --labelled fits once on all its "
                    "questions. Leave out one of the two."
                )
        return config

    @property
    def decides(self) -> bool:
        """Whether answer sets or a threshold are asked for."""
        return bool(self.coverage or self.max_error)

    @property
    def draws_examples(self) -> bool:
        """Whether the paper's examples are drawn. `undo` by itself takes no question from the task."""
        only_undo = set(self.methods or ()) - {NONE} == {UNDO}
        return self.labelled is None and (
            not only_undo or not self.model_fields_set.isdisjoint(_OF_THE_PAPER)
        )

    def chosen_methods(self, has_base: bool, chat: bool = False) -> list[str]:
        """List `none` and the named methods or, if none is named, the defaults that can be fitted.

        `undo` is no part of the paper's protocol, and not every base model can read a `chat` prompt.
        """
        possible = [
            name
            for name, method in METHODS.items()
            if method.default and (has_base or method.needs != "base")
        ]
        if has_base and self.labelled is not None and not chat:
            possible.append(UNDO)
        return [name for name in METHODS if name == NONE or name in (self.methods or possible)]
