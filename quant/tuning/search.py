"""The order in which the means of tuning are tried."""

from dataclasses import dataclass, replace

from npubench.models.graph import Graph, Tensors
from npubench.quant.calibration.statistics import Statistics
from npubench.quant.targets.noe.compiler import calibrate
from npubench.quant.targets.noe.network import LayerGraph
from npubench.quant.targets.noe.settings import Settings
from npubench.quant.tuning import rewrites
from npubench.quant.tuning.candidate import Build, Design, HeldSamples, build, observe_design, precisions_in
from npubench.quant.tuning.clipping import choose_clip, is_lopsided, unclipped
from npubench.quant.tuning.passes.equalization import centre, equalize
from npubench.quant.tuning.passes.mixed_precision import Cost, raise_layers
from npubench.quant.tuning.scoring import Goal, Score
from npubench.quant.tuning.tails import fit_tails, measure_peaks
from npubench.quant.tuning.trials import Attempt, Trial, Trials

# The rest of the time is kept for the weights.
_ACTIVATIONS_SHARE = 0.5
# A few samples seldom show the rare outlier that a narrower range would clip, so it has to win clearly.
_BOLD_CAUTION, _BOLD_MARGIN = 0.02, 0.8


@dataclass(frozen=True)
class Outcome:
    before: Trial
    after: Trial
    attempts: list[Attempt]


@dataclass(frozen=True)
class _Shape:
    """A float network with what has been measured on it. `score` leaves out the weights' rounding."""

    design: Design
    peaks: Tensors
    statistics: dict[str, Statistics]
    score: Score


def search(graph: Graph, settings: Settings, trials: Trials, goal: Goal, cost: Cost) -> Outcome:
    trials.report("Quantizing the model as it is", 0, None)
    start = trials.budget.spent
    plan = calibrate(graph, settings, HeldSamples(trials.samples), trials.threads)
    names = {node.name: node.name for node in plan.network.graph.nodes}
    design = Design(plan.network, precisions=precisions_in(plan))
    before = best = Trial(Build(design, plan, names), trials.judge(plan))
    trials.trial_seconds = trials.budget.spent - start
    if not trials.budget.allows(3 * trials.trial_seconds):
        return Outcome(before, before, [Attempt("tuning", False, None, "no time was left")])

    activations = _Activations(design, trials)
    shape = activations.search()
    rounded = trials.fitted(build(shape.design, shape.statistics), "Rounding the weights")
    helps = rounded.score.relative_to(before.score) < 1
    attempts = [replace(attempt, kept=attempt.kept and helps) for attempt in activations.attempts]
    detail = "error compensation, bias correction, exact multipliers and dead channels"
    attempts.append(Attempt("weight rounding", helps, rounded.score, detail))
    if helps:
        best = rounded
    if goal.excess(best.score) > 1:
        raised, attempt = raise_layers(shape.design, shape.statistics, rounded, trials, goal, cost)
        best = raised or best
        attempts.append(attempt)
    return Outcome(before, best, attempts)


class _Activations:
    """The steps that cut the activations' error. They are judged with fine weights, since the plain rounding
    of 8-bit ones would drown their gain in an error that a later step removes."""

    def __init__(self, design: Design, trials: Trials) -> None:
        self._trials, self._start = trials, design
        self.attempts: list[Attempt] = []
        trials.report("Measuring the channels", 0, None)
        self._peaks = measure_peaks(design.network, trials.fitting, trials.threads)
        self._statistics = self._observe(design.network, self._peaks)
        clips = {
            name: clip
            for name, own in self._peaks.items()
            if (clip := unclipped(own, self._statistics[name]))
        }
        self._best = self._judged(replace(design, clips=clips), self._peaks, self._statistics)
        self._seconds = 2 * trials.trial_seconds

    def search(self) -> _Shape:
        network = self._start.network
        if self._begin("clipping"):
            self._weigh(
                "clipping", self._clipped(network, self._peaks, self._statistics), "a factor for each layer"
            )
        equalized = False
        if self._begin("equalization"):
            equalized = self._weigh(
                "equalization", self._equalized(network), "across layers, channel by channel"
            )
        pooled = rewrites.restate_pools(network)
        if _operators(pooled) != _operators(network) and self._begin("pooling"):
            shape = self._equalized(pooled) if equalized else self._measured(pooled, self._measure(pooled))
            self._weigh("pooling", shape, "global averages get ranges of their own")
        if self._begin("tighter clipping"):
            best = self._best
            shape = self._clipped(best.design.network, best.peaks, best.statistics, _BOLD_CAUTION)
            self._weigh("tighter clipping", shape, "for a model that shrugs off outliers", _BOLD_MARGIN)
        return self._best

    def _begin(self, name: str) -> bool:
        if not self._trials.budget.allows(self._seconds, _ACTIVATIONS_SHARE):
            self.attempts.append(Attempt(name, False, None, "no time was left"))
            return False
        self._trials.report(f"Trying {name}", 0, None)
        return True

    def _weigh(self, name: str, shape: _Shape, detail: str, margin: float = 1) -> bool:
        helps = shape.score.relative_to(self._best.score) < margin
        self.attempts.append(Attempt(name, helps, shape.score, f"{detail}; scored with fine weights"))
        if helps:
            self._best = shape
        return helps

    def _equalized(self, network: LayerGraph) -> _Shape:
        restated = rewrites.restate_scalings(network)
        known = {name: peaks for name, peaks in self._peaks.items() if name in restated.graph.producers()}
        restated = rewrites.restate_swishes(restated, known)
        same = _operators(restated) == _operators(self._start.network)
        peaks = self._peaks if same else self._measure(restated)
        return self._measured(*equalize(*centre(restated, peaks)))

    def _measure(self, network: LayerGraph) -> Tensors:
        return measure_peaks(network, self._trials.fitting, self._trials.threads)

    def _observe(self, network: LayerGraph, peaks: Tensors) -> dict[str, Statistics]:
        lopsided = {name for name, tails in fit_tails(network, peaks).items() if is_lopsided(tails)}
        return observe_design(network, self._trials.samples, lopsided, self._trials.threads)

    def _measured(self, network: LayerGraph, peaks: Tensors) -> _Shape:
        return self._clipped(network, peaks, self._observe(network, peaks))

    def _clipped(
        self, network: LayerGraph, peaks: Tensors, statistics: dict[str, Statistics], caution: float = 1
    ) -> _Shape:
        tails = fit_tails(network, peaks, caution)
        clips = {name: clip for name in tails if (clip := choose_clip(tails[name], statistics[name]))}
        design = Design(network, clips, _inherited(self._start, network))
        return self._judged(design, peaks, statistics)

    def _judged(self, design: Design, peaks: Tensors, statistics: dict[str, Statistics]) -> _Shape:
        score = self._trials.judge(build(design, statistics, fine_weights=True).plan)
        return _Shape(design, peaks, statistics, score)


def _operators(network: LayerGraph) -> list[tuple[str, str]]:
    return [(layer.op, layer.outputs[0]) for layer in network.layers]


def _inherited(start: Design, network: LayerGraph) -> dict[str, str]:
    """The user's precisions, with each added layer taking that of the layer that it serves."""
    precisions, known = dict(start.precisions), start.network.graph.specs
    for layer in reversed(network.layers):
        if layer.outputs[0] in precisions:
            added = (name for name in layer.inputs if name not in known)
            precisions |= dict.fromkeys(added, precisions[layer.outputs[0]])
    return precisions
