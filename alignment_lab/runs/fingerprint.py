"""The one answer to "is this the same thing?", for reusing, resuming, pairing and pooling."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import JsonValue


@dataclass(frozen=True)
class Diff:
    """The parts in which two fingerprints differ. It is false if there are none."""

    parts: Mapping[str, tuple[JsonValue, JsonValue]]

    def __bool__(self) -> bool:
        return bool(self.parts)

    def names(self) -> str:
        """The parts' names as a phrase: `precision and prompts`."""
        *others, last = self.parts
        return f"{', '.join(others)} and {last}" if others else last

    def lines(self, before: str = "was", after: str = "is now") -> str:
        """One indented line for each part, with both of its values."""
        return "".join(
            f"\n  {name}: {before} {old}, {after} {new}" for name, (old, new) in self.parts.items()
        )


@dataclass(frozen=True)
class Fingerprint:
    """Everything that an adapter or a score depends on, part by part.

    A part has a name that users understand. Its value is a setting, or a digest of some content:
    the weights, the questions, the chat template.
    """

    parts: Mapping[str, JsonValue] = field(default_factory=dict)

    def __or__(self, other: "Fingerprint") -> "Fingerprint":
        return Fingerprint({**self.parts, **other.parts})

    def __contains__(self, name: str) -> bool:
        return name in self.parts

    def __getitem__(self, name: str) -> JsonValue:
        return self.parts[name]

    def diff(self, other: "Fingerprint") -> Diff:
        """Compare the parts that both have. A part is absent where it has no bearing on the result."""
        shared = (name for name in other.parts if name in self.parts)
        return Diff({name: (self[name], other[name]) for name in shared if self[name] != other[name]})

    def only(self, *names: str) -> "Fingerprint":
        return Fingerprint({name: value for name, value in self.parts.items() if name in names})

    def without(self, *names: str) -> "Fingerprint":
        return Fingerprint({name: value for name, value in self.parts.items() if name not in names})

    def of(self, owner: str) -> "Fingerprint":
        """Add an owner to each name (`weights of base`), so that several models or tasks can be joined."""
        return Fingerprint({f"{name} of {owner}": value for name, value in self.parts.items()})
