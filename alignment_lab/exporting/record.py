"""The file by which an exported folder says what was folded into it."""

from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import PositiveFloat, PositiveInt

from alignment_lab.config.schema import Config
from alignment_lab.errors import LabError
from alignment_lab.hashing import digest_files
from alignment_lab.storage import stored_json, write_json

FORMAT_VERSION = 1
RECORD, CALIBRATOR, CARD = "export.json", "calibrator.json", "README.md"


class ExportRecord(Config):
    format_version: int = FORMAT_VERSION
    temperature: PositiveFloat
    """The calibrator's, which was folded in."""
    total_temperature: PositiveFloat
    """The product of all that were, if the source was itself an export."""
    source_weights: str
    source_adapter: str | None
    """With `source_weights`, the model that the calibrator was fitted for."""
    tensors: str
    """A digest of the exported weights, which is the same for every copy of them."""
    options: PositiveInt
    """How many letters are single tokens at one position. The temperature is exact for those alone."""
    files: dict[str, str] = {}
    """The digest of each other file that was written."""

    @classmethod
    def load(cls, path: Path) -> Self:
        with stored_json(path, FORMAT_VERSION) as content:
            return cls.model_validate(content)

    def save(self, folder: Path) -> None:
        files = {file.name: digest_files([file]) for file in sorted(folder.iterdir())}
        write_json(folder / RECORD, self.model_dump() | {"files": files})


def file_of(model: str, revision: str | None, name: str) -> Path | None:
    """Find one file of a model in a folder or on the hub. None if it has no such file."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    from alignment_lab.models.files import explained

    with explained(model), suppress(EntryNotFoundError):
        return Path(hf_hub_download(model, name, revision=revision))
    return None


def record_of(model: str, revision: str | None) -> ExportRecord | None:
    path = file_of(model, revision, RECORD)
    return ExportRecord.load(path) if path else None


def require_replaceable(folder: Path) -> None:
    """Check that writing `folder` loses nothing: it is new, empty, or an earlier export as it was written."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise LabError(f"{folder} is a file. Give --out a new folder.")
    ours: dict[str, str] = {}
    with suppress(LabError):
        ours = ExportRecord.load(folder / RECORD).files | {RECORD: digest_files([folder / RECORD])}
    for path in sorted(folder.iterdir()):
        if not (path.is_file() and path.name in ours and digest_files([path]) == ours[path.name]):
            raise LabError(
                f"{folder} holds {path.name}, which is not as an earlier export wrote it, and would be "
                "lost. Move it, or give --out a new folder."
            )
