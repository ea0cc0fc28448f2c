"""Building candidates as the vendor would, and judging them on samples set aside."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from npubench.errors import InputError
from npubench.models.executor import Executor
from npubench.models.graph import Graph, Tensors
from npubench.quant.calibration.observers import map_in_order
from npubench.quant.targets.noe.compiler import build_program
from npubench.quant.targets.noe.plan import QuantPlan
from npubench.quant.targets.noe.program import Simulator
from npubench.quant.tuning.candidate import Build, build, observe_design
from npubench.quant.tuning.passes.weight_rounding import fit_weights
from npubench.quant.tuning.scoring import Run, Score, score

_ONE_IN = 5
# Fitting holds a few tensors of every sample, as floats and as integers.
_FITTING_BYTES = 2.5e9
_BYTES_FOR_EACH_VALUE_OF_THE_LARGEST_TENSOR = 15

Report = Callable[[str, int, int | None], None]


@dataclass(frozen=True)
class Trial:
    built: Build
    score: Score


@dataclass(frozen=True)
class Attempt:
    """One means of tuning. `score` is None if it was not tried."""

    name: str
    kept: bool
    score: Score | None
    detail: str


class Budget:
    def __init__(self, seconds: float) -> None:
        self.seconds, self._start = seconds, time.monotonic()
        #: Set once anything has been left out for lack of time.
        self.ran_out = False

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    def allows(self, seconds: float, share: float = 1) -> bool:
        """Whether work of this length would end within the first `share` of the budget."""
        allowed = self.spent + seconds < self.seconds * share
        self.ran_out |= not allowed
        return allowed


class Trials:
    """The vendor calibrates on all `samples`. Tuning learns from `fitting` and is judged on `judging`, which
    are the same only if there is just one sample."""

    def __init__(
        self,
        reference: Graph,
        samples: Sequence[Tensors],
        states: Collection[str],
        threads: int,
        budget: Budget,
        report: Report,
    ) -> None:
        self.samples, self.threads, self.budget, self.report = samples, threads, budget, report
        count = len(samples)
        # Neighbouring frames are near copies, so a sequence gives up its end.
        aside = range(count - -(-count // _ONE_IN), count) if states else range(count - 1, -1, -_ONE_IN)
        self.judging = [samples[index] for index in aside]
        self.fitting = [feeds for index, feeds in enumerate(samples) if index not in aside] or self.judging
        if states:
            # Calibration leaves out a stream's first frame, whose empty state can cause most of the error.
            self.fitting = [*self.fitting, *(_cold(feeds, states) for feeds in self.fitting[::_ONE_IN])]
            self.judging = [*self.judging, _cold(self.judging[-1], states)]
        run = Executor(reference, 1).run
        check_finite(run, samples, threads)
        self._wanted = list(map_in_order(run, self.judging, threads))
        #: The seconds that calibrating and judging one candidate have taken.
        self.trial_seconds = 0.0

    def judge(self, plan: QuantPlan) -> Score:
        found = map_in_order(Simulator(build_program(plan), 1).run, self.judging, self.threads)
        return score(self._wanted, found, plan.network.graph.outputs)

    def fitted(self, built: Build, description: str) -> Trial:
        """The design with its weights rounded, calibrated afresh."""
        layers, specs = len(built.plan.steps), built.plan.network.graph.specs
        largest = max(specs[name].size for step in built.plan.steps for name in step.layer.outputs if name)
        room = max(1, int(_FITTING_BYTES / (_BYTES_FOR_EACH_VALUE_OF_THE_LARGEST_TENSOR * largest + 1)))

        def go_on(done: int) -> bool:
            self.report(description, done, layers)
            return self.budget.allows(self.trial_seconds)

        design = fit_weights(built, self.fitting[:: -(-len(self.fitting) // room)], self.threads, go_on)
        moments = {name for name, clip in design.clips.items() if clip.kind == "aciq_gauss"}
        built = build(design, observe_design(design.network, self.samples, moments, self.threads))
        return Trial(built, self.judge(built.plan))


def check_finite(reference: Run, samples: Sequence[Tensors], threads: int) -> None:
    for index, outputs in enumerate(map_in_order(reference, samples, threads)):
        if spoilt := [name for name, values in outputs.items() if not np.isfinite(values).all()]:
            raise InputError(
                f"The float model's {spoilt[0]} has NaN or infinity on sample {index} (counting from 0) "
                f"of the {len(samples)} that tuning uses. Leave that sample out, or repair the model."
            )


def _cold(feeds: Tensors, states: Collection[str]) -> Tensors:
    return feeds | {name: np.zeros_like(feeds[name]) for name in states}
