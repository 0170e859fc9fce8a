"""Post-hoc calibration. The methods take arrays of logits from any source, and import no torch."""

from alignment_lab.calibration.methods import METHODS, Kde, Temperature, fit

__all__ = ["METHODS", "Kde", "Temperature", "fit"]
