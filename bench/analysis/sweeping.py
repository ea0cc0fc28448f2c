"""Scoring the quantizer's other settings on the evaluation data."""

from itertools import islice

from npubench.bench.analysis.records import error_of
from npubench.bench.analysis.survey import FloatRun, next_state
from npubench.bench.analysis.views import NoeView, threads_for_each
from npubench.bench.harness.scorecard import Scorecard
from npubench.bench.preparing.prepared import PreparedWorkload
from npubench.bench.progress import Progress
from npubench.models.graph import Tensors
from npubench.quant.analysis.losses import noise_ratio
from npubench.quant.analysis.sweep import Choice, choices, trial_count
from npubench.quant.analysis.work import float_work
from npubench.quant.calibration import map_in_order
from npubench.quant.targets.noe.compiler import build_program
from npubench.quant.targets.noe.program import Simulator
from npubench.reports.analysis import Trial

# In multiply-accumulates, for each trial.
_WORK = 3.2e10
_FEWEST_SAMPLES, _MOST_SAMPLES = 4, 64


def sweep_settings(
    workload: PreparedWorkload, view: NoeView, available: int, threads: int, progress: Progress
) -> list[Trial]:
    """Best first. Every trial takes the same samples, and a large model fewer of them."""
    count = min(available, _MOST_SAMPLES, max(_FEWEST_SAMPLES, int(_WORK / float_work(view.graph))))
    # A sequence is taken from its start; other data is often sorted by class, so it is taken throughout.
    stride = 1 if workload.state else available // count
    samples = list(islice(workload.evaluation, 0, count * stride, stride))
    expected = list(map(FloatRun(workload, workload.reference.graph, threads).run, samples))
    current = Choice.of(view.target.plan)
    trials: dict[Choice, Trial] = {}

    def loss(choice: Choice) -> float:
        return noise_ratio(trials[choice].error.sqnr_db)

    def score(choice: Choice) -> Trial:
        plan = view.target.plan if choice == current else choice.plan(view.target.plan, view.statistics)
        simulator, state, card = Simulator(build_program(plan), each), Tensors(), Scorecard(workload)
        for sample, wanted in zip(samples, expected, strict=True):
            outputs = simulator.run(sample.feeds | state)
            card.add(wanted, outputs)
            state = next_state(workload, outputs)
        return _trial(choice, card, choice == current)

    each = threads_for_each(view.graph, threads)
    for batch in choices(current, loss):
        found = map_in_order(score, batch, threads // each)
        for choice in batch:
            progress.step("Trying other settings", len(trials), trial_count(current))
            trials[choice] = next(found)
    return [trials[choice] for choice in sorted(trials, key=loss)]


def _trial(choice: Choice, card: Scorecard, current: bool) -> Trial:
    worst = max(card.judged(), key=lambda meter: noise_ratio(meter.total.sqnr_db))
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
