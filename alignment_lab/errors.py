"""The one exception that users are meant to see."""

from collections.abc import Iterable
from difflib import get_close_matches


class LabError(Exception):
    """Bad input or a run that cannot go on. The message gives place, cause and remedy."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known name, or all of them when none is near."""
    names = sorted(known)
    nearest = get_close_matches(name.lower(), names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."
