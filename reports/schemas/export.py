"""The contents of `export.json`."""

from pathlib import Path

from pydantic import ConfigDict, Field

from npubench.findings import Finding
from npubench.reports.schemas.base import Document


class Export(Document):
    """The files that deploy a model, and how to use them. Each backend adds keys of its own."""

    FILE = "export.json"
    model_config = ConfigDict(extra="allow")

    workload: str
    backend: str
    names: list[str] = Field(alias="files")
    """The other files, relative to the folder."""
    command: tuple[str, ...]
    """The vendor's next step, to be run in the folder. Empty where there is none."""
    state: dict[str, str]
    findings: list[Finding]

    @property
    def files(self) -> list[Path]:
        """Every file that was written."""
        return [Path(self.folder or "", name) for name in (*self.names, self.FILE)]
