"""Figures. Only `canvas` and `drawing` import matplotlib: the other modules decide what is shown."""
