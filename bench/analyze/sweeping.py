"""Scoring other settings on the evaluation data."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Self

from npubench.bench.analyze.layer_comparison import FloatRun, next_state
from npubench.bench.analyze.records import error_of
from npubench.bench.analyze.tapped_runners import NoeView, threads_for_each
from npubench.bench.harness.scorecard import Scorecard
from npubench.bench.progress import Progress
from npubench.bench.workload.prepared import PreparedWorkload
from npubench.models.data.dataset import Sample
from npubench.models.graph import Tensors
from npubench.quant.analysis.losses import noise_ratio
from npubench.quant.analysis.target import RunLayer
from npubench.quant.analysis.work import float_work
from npubench.quant.calibration.observers import map_in_order
from npubench.quant.metrics.outputs import OutputMeter
from npubench.quant.targets.noe.compiler import build_program
from npubench.quant.targets.noe.program import Simulator
from npubench.quant.targets.noe.sweep import Choice, choices, trial_count
from npubench.reports.schemas.analysis import Trial

# In multiply-accumulates, for each trial.
_WORK = 3.2e10
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 64


class Sampled:
    """Some of the first `available` evaluation samples, to score a backend's settings on."""

    def __init__(self, workload: PreparedWorkload, available: int, count: int, threads: int) -> None:
        self._workload, self._threads, self.count = workload, threads, count
        # A sequence is taken from its start; other data is often sorted by class, so it is taken throughout.
        self._stride = 1 if workload.state else available // count
        self._kept: list[tuple[Sample, Tensors]] | None = None

    @classmethod
    def few(cls, workload: PreparedWorkload, available: int, threads: int, work: float = _WORK) -> Self:
        """As many as `work` pays for, kept in memory with the float model's answers."""
        affordable = max(_FEWEST_SAMPLES, int(work / float_work(workload.model.graph)))
        sampled = cls(workload, available, min(available, _MOST_SAMPLES, affordable), threads)
        sampled._kept = list(sampled._answered())
        return sampled

    def _answered(self) -> Iterator[tuple[Sample, Tensors]]:
        reference = FloatRun(self._workload, self._workload.reference.graph, self._threads)
        for sample in islice(self._workload.evaluation, 0, self.count * self._stride, self._stride):
            yield sample, reference.run(sample)

    def score(
        self, run: RunLayer, overflows: Callable[[Tensors], Mapping[str, int]] | None = None
    ) -> Scorecard:
        state, card = Tensors(), Scorecard(self._workload)
        for sample, wanted in self._kept or self._answered():
            feeds = sample.feeds | sample.carried(state)
            outputs = run(feeds)
            card.add(wanted, outputs)
            card.add_overflows(overflows(feeds) if overflows else {})
            state = next_state(self._workload, outputs)
        return card


def worst_output(card: Scorecard) -> OutputMeter:
    return max(card.judged(), key=lambda meter: noise_ratio(meter.total.sqnr_db))


def sweep_settings(
    workload: PreparedWorkload, view: NoeView, available: int, threads: int, progress: Progress
) -> list[Trial]:
    """Best first. Every trial takes the same samples, and a large model fewer of them."""
    data = Sampled.few(workload, available, threads)
    current = Choice.of(view.target.plan)
    trials: dict[Choice, Trial] = {}

    def loss(choice: Choice) -> float:
        return noise_ratio(trials[choice].error.sqnr_db)

    def score(choice: Choice) -> Trial:
        plan = view.target.plan if choice == current else choice.plan(view.target.plan, view.statistics)
        return _trial(choice, data.score(Simulator(build_program(plan), each).run), choice == current)

    each = threads_for_each(view.graph, threads)
    for batch in choices(current, loss):
        found = map_in_order(score, batch, threads // each)
        for choice in batch:
            progress.step("Trying other settings", len(trials), trial_count(current))
            trials[choice] = next(found)
    return [trials[choice] for choice in sorted(trials, key=loss)]


def _trial(choice: Choice, card: Scorecard, current: bool) -> Trial:
    worst = worst_output(card)
    return Trial(
        per_channel=choice.quantize_method_for_weight.per_channel,
        symmetric=choice.quantize_method_for_activation.symmetric,
        strategy=str(choice.calibration_strategy_for_activation),
        settings={key: str(value) for key, value in vars(choice).items()},
        current=current,
        error=error_of(worst.total),
        output=worst.name,
        top1_agreement=worst.top1_hits / worst.rankings if worst.rankings else None,
        samples=card.samples,
    )
