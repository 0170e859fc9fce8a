"""Names that have moved. Delete this file once nothing imports them from here."""

from alignment_lab.runs_layout import BASE
from alignment_lab.training.schemes import Scheme, load_schemes

__all__ = ["BASE", "Scheme", "load_schemes"]
