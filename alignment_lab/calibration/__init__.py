"""Post-hoc calibration. The methods take arrays of logits from any source, and import no torch."""

from alignment_lab.calibration.methods import METHODS, Isotonic, Kde, Temperature, fit

__all__ = ["METHODS", "Isotonic", "Kde", "Temperature", "fit"]
