"""A workload with its files opened and checked: all that the harness needs."""

from dataclasses import dataclass, field
from typing import Any

from npubench.bench.tasks.base import Labels, Task
from npubench.findings import Finding
from npubench.models.data.dataset import Dataset
from npubench.models.model import Model

SYNTHETIC_CALIBRATION = Finding(
    "synthetic-calibration", "The calibration data is made up, so scales may be off. Give --calib."
)
EVALUATED_ON_CALIBRATION = Finding(
    "evaluated-on-calibration",
    "The evaluation data is the calibration data, which flatters int8 accuracy. Give different --calib and "
    "--input.",
)


@dataclass(frozen=True)
class PreparedWorkload:
    """A workload that is ready to run.

    `reference` is the float model to score against, usually `model` itself.
    `state` maps an input to the output that feeds it on the next frame; `evaluation` gives those inputs'
    starting values with every sample, and `calibration` already has the state rolled forward. `labels` has
    one entry for each evaluation sample. `options` holds each backend's settings, not yet validated.
    """

    name: str
    model: Model
    reference: Model
    evaluation: Dataset
    calibration: Dataset
    state: dict[str, str] = field(default_factory=dict)
    task: Task[Any] | None = None
    labels: Labels | None = None
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    trained: bool = True
    #: The user gave evaluation data, and it is not the calibration data.
    has_own_evaluation: bool = False

    def caveats(self, calibrated: bool) -> list[Finding]:
        """The findings that apply, given whether the calibration data was read."""
        moot = () if calibrated else (SYNTHETIC_CALIBRATION, EVALUATED_ON_CALIBRATION)
        return [each for each in self.findings if each not in moot]
