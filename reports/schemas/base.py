"""What all saved records share."""

from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue
from pydantic_core import to_json

from npubench.reports.own_files import write_own


def escape_surrogates(value: Any) -> Any:
    """Spell out the bytes of file names that are not UTF-8, which JSON cannot hold."""
    if isinstance(value, dict):
        return {escape_surrogates(key): escape_surrogates(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(escape_surrogates, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


class Record(BaseModel):
    """A part of a saved file. NaN and infinity are stored as null."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    def to_json(self) -> str:
        """The record as its file holds it."""
        content = escape_surrogates(self.model_dump(by_alias=True))
        return to_json(content, indent=1, inf_nan_mode="null").decode() + "\n"


class Document(Record):
    """A record that is a file of its own, and what a command's function returns."""

    FILE: ClassVar[str]
    """Its name in an output folder."""
    KEY: ClassVar[str] = ""
    """A field that no other kind of file has, for a kind that is read back under any name."""

    schema_version: int = Field(default=1, ge=1)
    folder: Path | None = Field(default=None, exclude=True)
    """Where the record was written. Not stored."""

    @classmethod
    def is_kind_of(cls, content: dict[str, Any]) -> bool:
        """Whether a JSON file's content is meant to be this record, valid or not."""
        return content.keys() >= {"schema_version", cls.KEY}

    def save(self, path: Path) -> None:
        """Write the record, unless that would replace a file which npubench did not write."""
        write_own(path, self.to_json())


class StampedDocument(Document):
    """A document that says when, by which command and on which machine it was made."""

    created: datetime
    command: list[str] | None = None
    environment: dict[str, JsonValue]
