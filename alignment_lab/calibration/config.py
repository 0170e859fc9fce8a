"""The options of a calibration."""

from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt

from alignment_lab.calibration.methods import METHODS
from alignment_lab.config.recipe import Distinct, Draws, NotEmpty
from alignment_lab.config.schema import Config, Several
from alignment_lab.errors import suggestion
from alignment_lab.eval.calibrated import NONE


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

    def chosen_methods(self, has_base: bool) -> list[str]:
        """List `none` and the named methods or, if none is named, the defaults that can be fitted."""
        possible = [
            name
            for name, method in METHODS.items()
            if method.default and (has_base or method.needs != "base")
        ]
        return [name for name in METHODS if name == NONE or name in (self.methods or possible)]
