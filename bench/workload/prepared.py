"""A workload with its files opened and checked: all that the harness needs."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from npubench.findings import Finding
from npubench.models.data.dataset import Dataset
from npubench.models.graph import Array
from npubench.models.model import Model

TaskKind = Literal["classification", "picture", "matting"]


@dataclass(frozen=True)
class Task:
    """What the outputs mean, which decides the task metrics and the picture that each backend writes.

    `output` holds the scores, the picture or the alpha matte. A picture spans `value_range`. A matte is
    composited with the output `foreground`, if there is one.
    """

    kind: TaskKind
    output: str
    foreground: str | None = None
    value_range: tuple[float, float] = (0.0, 1.0)


class Labels(Protocol):
    """An array, or entries that are read from disk one at a time."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Array: ...


@dataclass(frozen=True)
class PreparedWorkload:
    """`reference` is the float model to score against, usually `model` itself.

    `state` maps an input to the output that feeds it on the next frame; `evaluation` gives those inputs'
    starting values with every sample, and `calibration` already has the state rolled forward. `labels` has
    one entry (a class, a matte or a picture) for each evaluation sample. `options`
    holds each backend's settings, not yet validated.
    """

    name: str
    model: Model
    reference: Model
    evaluation: Dataset
    calibration: Dataset
    state: dict[str, str] = field(default_factory=dict)
    task: Task | None = None
    labels: Labels | None = None
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    #: Findings that matter only where a backend reads the calibration data.
    calibration_findings: tuple[Finding, ...] = ()
    trained: bool = True
    #: The user gave evaluation data, and it is not the calibration data.
    has_own_evaluation: bool = False

    def caveats(self, calibrated: bool) -> list[Finding]:
        """The findings that apply, given whether the calibration data was read."""
        return [each for each in self.findings if calibrated or each not in self.calibration_findings]
