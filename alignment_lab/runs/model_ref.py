"""Which model a score belongs to, and what it is called."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import JsonValue

from alignment_lab.hashing import digest
from alignment_lab.models.parts import Part
from alignment_lab.runs.fingerprint import Fingerprint

BASE = "base"
"""The scheme of a model that has no adapter."""


@dataclass(frozen=True)
class ModelRef:
    """A model as it is, or with one adapter. This names the model, and holds no weights."""

    model: str
    """The hub name or folder of the weights."""
    scheme: str = BASE
    seed: int | None = None
    variant: Mapping[str, JsonValue] = field(default_factory=dict, hash=False)
    """The values of the swept keys that bear on this model."""
    family: str | None = None
    stage: str | None = None
    step: int | None = 0
    adapter: Path | None = None
    alias: str | None = None
    """Shown in place of the scheme. Outside a study, a model without an adapter need not be a base."""
    tags: Mapping[str, JsonValue] = field(default_factory=dict, hash=False)
    """What tells this model apart from one of the same name in another run."""
    parent: "ModelRef | None" = field(default=None, compare=False, repr=False)
    """The model that this one came from and is compared with, if the run knows it."""
    training: Fingerprint = field(default_factory=Fingerprint, compare=False, repr=False)
    """What the adapter was trained with. It is empty if we did not train it."""
    reverted: Part | None = None
    """The part in which the parent's weights were put back, to find out what that part does."""

    @property
    def name(self) -> str:
        """The name in tables. All seeds and steps of a scheme share it."""
        head = f"{self.family} {self.stage}" if self.family else self.alias or self.scheme
        head += f" with {self.reverted} put back" if self.reverted else ""
        return " ".join([head, *(f"{key.rpartition('.')[2]}={value}" for key, value in self.keys.items())])

    @property
    def label(self) -> str:
        """The name with the seed."""
        return self.name if self.seed is None else f"{self.name} seed {self.seed}"

    @property
    def keys(self) -> dict[str, JsonValue]:
        """The variant's values and the tags, sorted so that either way of differing gives one name."""
        return dict(
            sorted({**self.variant, **self.tags}.items(), key=lambda pair: (pair[0] == "run", pair[0]))
        )

    @property
    def id(self) -> str:
        """Identifies the model within its run directory, at any step and whatever it is shown as."""
        return self._as_stored().label

    @property
    def folder(self) -> Path:
        """Where its files lie below adapters/, predictions/ and rows/."""
        name = self._as_stored().name
        # Two names can become alike once they are made safe for a file system.
        safe = name if slug(name) == name else f"{slug(name)}-{digest(name, self.variant)[:6]}"
        return Path(safe) if self.seed is None else Path(safe, f"seed-{self.seed}")

    @property
    def is_base(self) -> bool:
        """Whether it is a model on its own: no adapter, and no later stage of another model."""
        return self.scheme == BASE and not self.family and not self.parent

    def row_keys(self) -> dict[str, Any]:
        """What a result row says about the model."""
        stage = {"family": self.family, "stage": self.stage} if self.family else {}
        names = {"model": self.model, "name": self.name, **stage, "scheme": self.scheme}
        reverted = {"reverted": self.reverted.to_json()} if self.reverted else {}
        return names | {"seed": self.seed, "variant": dict(self.variant), "step": self.step} | reverted

    def to_json(self) -> dict[str, Any]:
        stored = {key: value for key, value in self.row_keys().items() if key != "name"}
        parent = self.parent and self.parent.to_json()
        return stored | {"alias": self.alias, "parent": parent, "training": dict(self.training.parts)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            **{key: stored[key] for key in ("model", "scheme", "seed", "step")},
            family=stored.get("family"),
            stage=stored.get("stage"),
            alias=stored.get("alias"),
            variant=dict(stored["variant"]),
            parent=cls.from_json(stored["parent"]) if stored.get("parent") else None,
            training=Fingerprint(dict(stored.get("training", {}))),
            reverted=Part.from_json(stored["reverted"]) if "reverted" in stored else None,
        )

    def _as_stored(self) -> Self:
        return replace(self, alias=None, tags={})


def short_name(model: str) -> str:
    """The last part of a hub name or a path."""
    return Path(model).name or model


def distinct_slug(text: str) -> str:
    """Add a digest to a name that had to be changed, so that it stays apart from similar ones."""
    return text if slug(text) == text else slug(text) + digest(text)[:6]


def slug(text: str) -> str:
    """Make `text` safe as part of a file name."""
    return re.sub(r"[^\w.+=-]+", "_", text).strip("._")[:80] or "_"
