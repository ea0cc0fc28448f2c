"""One backend's timed turns, and the latency that they add up to."""

from collections.abc import Iterator
from math import comb
from statistics import median
from typing import Literal

import numpy as np

from npubench.bench.timing import Turn
from npubench.findings import Finding
from npubench.quant.verdicts import stability_findings
from npubench.reports.result import Latency

ROUNDS = 10

# A slow backend may spend so many budgets to reach so many turns: three for a median, six for an interval.
_OVERRUNS = {3: 20, 6: 4}
_NOISY_WIDTH = 0.25


def median_interval(values: list[float]) -> tuple[float, float] | None:
    """A distribution-free 95 % interval for the median. Fewer than six values cannot give one."""
    ordered, count = sorted(values), len(values)
    outside = tail = 0
    while (tail := tail + comb(count, outside)) * 40 <= 2**count:
        outside += 1
    return (ordered[outside - 1], ordered[-outside]) if outside else None


class Timings:
    def __init__(self) -> None:
        self._turns: list[Turn] = []
        self._run_ms: list[float] = []

    def add(self, turn: Turn) -> None:
        self._turns.append(turn)
        self._run_ms += turn.run_ms

    @property
    def median_ms(self) -> float:
        return median(self._run_ms)

    def wants_turn(self, round_index: int, budget: float) -> bool:
        """A backend whose runs outlast a round sits rounds out until its budget catches up."""
        spent = sum(self._run_ms) / 1e3
        overruns = (budgets for turns, budgets in _OVERRUNS.items() if len(self._turns) < turns)
        return spent < budget * max(overruns, default=(round_index + 1) / ROUNDS)

    def latency(self, kind: Literal["measured", "simulator"]) -> Latency:
        percentiles = np.percentile(self._run_ms, range(101)).tolist()
        # Runs in one turn share the machine's mood, so only the turns count as independent.
        rounds = [median(turn.run_ms) for turn in self._turns]
        interval = median_interval(rounds)
        return Latency(
            kind=kind,
            median_ms=percentiles[50],
            p90_ms=percentiles[90],
            p99_ms=percentiles[99],
            median_interval_ms=interval
            and (min(interval[0], percentiles[50]), max(interval[1], percentiles[50])),
            runs=len(self._run_ms),
            round_medians_ms=rounds,
            percentiles_ms=percentiles,
            stage_ms={
                stage: median(turn.stage_ms.get(stage, 0.0) for turn in self._turns)
                for stage in self._turns[0].stage_ms
            },
        )

    def findings(self, latency: Latency) -> Iterator[Finding]:
        yield from stability_findings(max(turn.instability for turn in self._turns))
        if latency.kind != "measured":
            return
        if latency.median_interval_ms is None:
            yield Finding(
                "few-runs",
                f"The time budget allowed {latency.runs} timed runs, too few for an interval. Raise "
                "--time-budget for one.",
                "note",
            )
        elif np.ptp(latency.median_interval_ms) > _NOISY_WIDTH * latency.median_ms:
            yield Finding(
                "noisy-timing",
                "The time changed much between rounds. Close other programs, or raise --time-budget.",
                "note",
            )
