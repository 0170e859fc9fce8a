"""What a model wrote after each prompt, as it is stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from alignment_lab.storage import stored_json, write_json

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Texts:
    by_id: Mapping[str, str]

    @classmethod
    def load(cls, path: Path) -> Self:
        with stored_json(path, FORMAT_VERSION) as content:
            return cls(dict(content["texts"]))

    def save(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, "texts": dict(self.by_id)})
