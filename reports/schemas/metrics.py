"""A task's metrics. They stand apart from the result, which commands that run nothing need not import."""

from typing import Literal

from pydantic import Field

from npubench.reports.schemas.base import Record


class MetricValue(Record):
    """A metric's value, with its confidence interval."""

    value: float | None
    interval: tuple[float, float] | None = Field(description="95 %.")


class MetricSpec(Record):
    """How to show a task's metric, and how to gate it."""

    name: str
    title: str
    unit: Literal["%", "share", "dB", ""] = Field(
        default="", description="A share goes from 0 to 1. So does `%`, which is shown as a percentage."
    )
    higher_is_better: bool = True
    tolerance: float | None = Field(
        default=None, description="The regression from a baseline that the gate allows by default."
    )

    @property
    def is_share(self) -> bool:
        """Whether the metric goes from 0 to 1."""
        return self.unit in ("%", "share")

    @property
    def heading(self) -> str:
        """The title of its column."""
        return f"{self.title} dB" if self.unit == "dB" else self.title
