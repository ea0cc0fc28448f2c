"""What tuning for any backend is given, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from npubench.bench.progress import Progress
from npubench.bench.workload.prepared import PreparedWorkload
from npubench.bench.workload.schema import Workload
from npubench.findings import Finding
from npubench.models.executor import Executor
from npubench.models.graph import Tensors
from npubench.quant.tuning.scoring import Goal, Run, Score, outputs_of, score
from npubench.quant.tuning.trials import Budget
from npubench.reports.schemas.tuning import RaisedLayer, Step

_MOST_SAMPLES = 256
_MOST_SAMPLE_BYTES = 1 << 30


@dataclass(frozen=True)
class Job:
    """`samples` are the calibration samples in use. `target`, `keywords` and the backend's `settings` are
    as on the command line, and `described` is what the first two mean."""

    target: str | Path | None
    keywords: Mapping[str, Any]
    described: Workload
    workload: PreparedWorkload
    samples: list[Tensors]
    settings: Mapping[str, Any]
    goal: Goal
    budget: Budget
    threads: int
    progress: Progress
    folder: Path

    @property
    def has_own_evaluation(self) -> bool:
        """Whether there is evaluation data that tuning has not seen."""
        reused = any(finding.code == "evaluated-on-calibration" for finding in self.workload.findings)
        return self.described.input is not None and not reused

    def evaluate(self, run: Run, description: str) -> Score:
        """On the evaluation data, frame after frame where there is a state."""
        workload, reference = self.workload, Executor(self.workload.reference.graph, self.threads).run

        def shown(feeds: Tensors) -> Tensors:
            self.progress.step(description, next(done), len(workload.evaluation))
            return run(feeds)

        done = iter(range(len(workload.evaluation)))
        wanted, found = (outputs_of(each, workload.evaluation, workload.state) for each in (reference, shown))
        return score(wanted, found, workload.model.graph.outputs)


@dataclass(frozen=True)
class Tuned:
    """`before` and `after` are on the samples that `scored_on` names. `write` writes the files into a
    folder, and lists them. `next_step` is a command to run."""

    before: Score
    after: Score
    scored_on: str
    steps: list[Step]
    raised: list[RaisedLayer]
    findings: list[Finding]
    write: Callable[[Path], list[Path]]
    next_step: list[str]
    names: dict[str, str] = field(default_factory=dict)


def choose_samples(workload: PreparedWorkload) -> tuple[list[Tensors], list[Finding]]:
    """As many calibration samples as tuning holds in memory, evenly spread."""
    size = sum(spec.size * spec.dtype.itemsize for spec in workload.model.graph.input_specs)
    count, most = len(workload.calibration), max(2, min(_MOST_SAMPLES, _MOST_SAMPLE_BYTES // max(size, 1)))
    samples = [sample.feeds for sample in islice(workload.calibration, 0, None, -(-count // most))]
    if len(samples) == count:
        return samples, []
    message = f"Tuning used {len(samples)} of the {count:,} calibration samples, evenly spread."
    return samples, [Finding("calibration-thinned", message, "note")]
