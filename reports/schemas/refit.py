"""What `bench refit` reports of a fit. Only the device file is stored."""

from pathlib import Path

from npubench.reports.schemas.base import Record


class FittedTiming(Record):
    """One model's measured time, and its estimates."""

    name: str
    measured_ms: float
    before_ms: float
    after_ms: float
    left_out_ms: float | None
    """From a fit without this model's family. Null if there are too few families."""


class Refit(Record):
    """A device fitted to a board's timings. Real times lie between `low` and `high` times its estimates."""

    file: Path
    timings: list[FittedTiming]
    low: float
    high: float
    caveats: list[str]
