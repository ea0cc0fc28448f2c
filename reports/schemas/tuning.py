"""The contents of `tune.json`. A figure that NaN or infinity has spoilt is null."""

from datetime import datetime
from pathlib import Path

from pydantic import JsonValue

from npubench.findings import Finding
from npubench.reports.result import Document, Record


class Figures(Record):
    """A distance from the original float model."""

    cosine: float | None
    mse: float | None
    sqnr_db: float | None
    top1_agreement: float | None = None


class TunedOutput(Record):
    name: str
    before: Figures
    after: Figures


class Step(Record):
    """One means of tuning, in the order tried."""

    name: str
    kept: bool
    sqnr_db: float | None = None
    """With the step applied, on the samples set aside. Null if it was not scored."""
    detail: str = ""


class RaisedLayer(Record):
    name: str
    """The node in the original model."""
    format: str
    """Such as `int16`, `float16` or `float32`."""
    detail: str = ""


class Goal(Record):
    description: str
    """Such as `cosine at least 0.999`."""
    met: bool


class Tuning(Document):
    created: datetime
    command: list[str] | None = None
    environment: dict[str, JsonValue]
    settings: dict[str, JsonValue] = {}
    workload: str
    backend: str
    samples: int
    scored_on: str
    """The samples that `outputs` were scored on, such as `calibration samples set aside`."""
    outputs: list[TunedOutput]
    steps: list[Step] = []
    raised: list[RaisedLayer] = []
    goal: Goal | None = None
    names: dict[str, str] = {}
    """The original name of each node of the tuned model."""
    findings: list[Finding] = []


def write_tuning_report(tuning: Tuning, path: Path) -> Path:
    from npubench.reports.html.pages import write_page

    return write_page("tuning", path, tuning=tuning)
