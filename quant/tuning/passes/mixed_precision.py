"""Mixed-precision search: promoting the fewest, cheapest layers above int8 until a goal holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from npubench.models.graph import Tensors
from npubench.quant.analysis.fused_layers import fused_layer, input_layers
from npubench.quant.analysis.layerwise import Layerwise
from npubench.quant.analysis.work import float_work
from npubench.quant.core.layers import LayerGraph
from npubench.quant.core.plan import QuantPlan
from npubench.quant.cost.estimate import estimate
from npubench.quant.metrics.outputs import distance
from npubench.quant.threads import map_in_order
from npubench.quant.tuning.candidate import Candidate
from npubench.quant.tuning.editing import wiring
from npubench.quant.tuning.passes.weight_rounding import WeightRounding
from npubench.quant.tuning.search import NO_TIME, Pass
from npubench.quant.tuning.trials import TuningData
from npubench.quant.tuning.tuner import Attempt

# In multiply-accumulates, for all the reruns together.
_MOST_WORK = 3e11
_MOST_PROBES = 3
_MOST_FITS = 6
# A choice that only just meets the goal on a few samples would miss it on others half of the time.
_AIM = 0.85
_WEIGHTS_SHARE = 0.3
_CLOSE_ENOUGH = 0.15


@dataclass(frozen=True)
class _Selection:
    """Layers to promote, by their outputs, and the share of the activations' error that they leave."""

    promoted: frozenset[str]
    left: float


class MixedPrecision(Pass):
    """Promotes layers to the first of `precisions` that can meet the goal. It follows `rounding`.

    The weights are rounded again for each selection of layers.
    """

    name = "mixed precision"

    def __init__(self, rounding: WeightRounding, precisions: Sequence[str]) -> None:
        self._rounding, self._precisions = rounding, precisions

    def apply(self, candidate: Candidate, data: TuningData) -> Candidate:
        goal = data.job.goal
        if goal.excess(candidate.score if data.has_kept() else data.baseline_score) <= 1:
            return candidate
        data.job.report("Trying higher precisions", 0, None)
        network = candidate.network
        everything = frozenset([*network.graph.inputs, *(layer.outputs[0] for layer in network.layers)])
        for precision in self._precisions:
            if not data.has_time():
                data.attempts.append(Attempt(self.name, False, None, NO_TIME))
                return candidate
            best = data.scored(_promote(candidate, everything, precision))
            if goal.excess(best.score) <= 1:
                selections = [*_greedy_selections(candidate, precision, data), _Selection(everything, 0)]
                return self._search(candidate, best, selections, precision, data)
        detail = f"the goal is missed even with every layer in {precision}"
        data.attempts.append(Attempt(self.name, False, best.score, detail))
        return candidate

    def _search(
        self, int8: Candidate, best: Candidate, selections: list[_Selection], precision: str, data: TuningData
    ) -> Candidate:
        """The first selection that meets the goal, or nearly the first. `best` has the last."""
        goal, budget = data.job.goal, data.job.budget
        aim, seconds = max(_AIM, goal.excess(best.score)), 3 * data.trial_seconds
        low, high, start = 0, len(selections) - 1, max(goal.excess(int8.score), 1.01)
        # Errors add up, so the excess falls in step with the share that is left, down to that of the weights.
        slope = start * (1 - _WEIGHTS_SHARE)
        for _ in range(_MOST_FITS):
            if high - low <= max(1, high * _CLOSE_ENOUGH) or not budget.allows(seconds):
                break
            predicted = (at for at, each in enumerate(selections) if start - slope * (1 - each.left) <= aim)
            guess = next(predicted, high)
            if guess >= high < len(selections) - 1:
                break
            # A few tensors usually hold most of the error, and one miss says little of the slope.
            guess = max(low + 1, min(guess, high - 1, 4 * low - 2 if low else guess))
            began, promoted = budget.spent, selections[guess].promoted
            description = f"Rounding again, with {len(promoted)} layers in {precision}"
            trial = self._rounding.rounded(_promote(int8, promoted, precision), data, description)
            seconds, excess = budget.spent - began, goal.excess(trial.score)
            slope = (start - excess) / max(1 - selections[guess].left, 1e-9)
            if excess <= aim:
                high, best = guess, trial
            else:
                low = guess
        detail = f"{len(selections[high].promoted)} layers in {precision}"
        data.attempts.append(Attempt(self.name, True, best.score, detail))
        return best


def _promote(int8: Candidate, names: frozenset[str], precision: str) -> Candidate:
    """The candidate as it was before its weights were rounded, with these layers in `precision`."""
    unrounded = int8.unrounded or int8
    return replace(unrounded, precisions=dict.fromkeys(names, precision) | dict(int8.precisions))


def _greedy_selections(int8: Candidate, precision: str, data: TuningData) -> list[_Selection]:
    """From no layer up, each adding the tensor that removes the most error for the time that it adds."""
    plan = (int8.unrounded or int8).plan(data.target.quantizer)
    network, distances = plan.network, int8.score.distances
    needs = _needs(network, data.target.inheriting_layers(network))
    needs = {name: layers for name, layers in needs.items() if name not in plan.float_types}
    gains = {
        name: sum(error / (distances[output].mse + 1e-30) for output, error in own.items()) + 1e-30
        for name, own in _sensitivities(plan, list(needs), data).items()
    }
    names = {layer.outputs[0]: layer.name for layer in network.layers}

    def times(kind: str) -> dict[str, float]:
        layers = estimate(network.graph, data.target.device, dict.fromkeys(names.values(), kind)).layers
        return {layer.name: layer.ms for layer in layers}

    before, after = times("int8"), times(precision)
    # No layer is free, so that of two equal choices the one with fewer layers wins.
    least = 0.1 * sum(before.values()) / len(names)
    prices = {output: max(after.get(name, 0) - before.get(name, 0), least) for output, name in names.items()}
    promoted, total = frozenset(int8.precisions), sum(gains.values())
    selections = [_Selection(promoted, 1)]
    while gains := {name: gain for name, gain in gains.items() if not needs[name] <= promoted}:
        costs = {name: sum(prices.get(x, least) for x in needs[name] - promoted) for name in gains}
        promoted |= needs[max(gains, key=lambda name: gains[name] / costs[name])]
        left = sum(gain for name, gain in gains.items() if not needs[name] <= promoted)
        selections.append(_Selection(promoted, left / total))
    return selections


def _needs(network: LayerGraph, inheriting: set[str]) -> dict[str, frozenset[str]]:
    """The layers to promote for each tensor to stay fine: an int8 reader would have it cast down again."""
    graph, readers = network.graph, wiring(network)[1]
    after: dict[str, set[str]] = {}
    order = [*graph.inputs, *(name for layer in network.layers for name in layer.outputs if name)]
    for name in reversed(order):
        moved = (x for each in readers[name] if each.outputs[0] in inheriting for x in each.outputs if x)
        after[name] = {reader.outputs[0] for reader in readers[name]}.union(*(after[x] for x in moved))
    needs = {name: frozenset({*graph.inputs, *after[name]}) for name in graph.inputs}
    for layer in network.layers:
        if layer.outputs[0] not in inheriting:
            needs[layer.outputs[0]] = frozenset({layer.outputs[0], *after[layer.outputs[0]]})
    return {name: layers for name, layers in needs.items() if graph.specs[name].is_float}


def _sensitivities(plan: QuantPlan, names: Sequence[str], data: TuningData) -> dict[str, dict[str, float]]:
    """For each tensor, the squared error that its rounding and clipping add to each output."""
    graph = plan.network.graph
    layers = [fused_layer(graph, layer.name, layer.source, layer.outputs) for layer in plan.network.layers]
    sites = [*input_layers(graph), *layers]
    model = Layerwise(graph, sites, data.job.threads)
    writers = {name: index for index, site in enumerate(sites) for name in site.outputs}

    def measure(clean: Tensors, name: str) -> None:
        if not clean[name].size:
            return
        stored = plan.formats[name]
        rounded = {name: stored.dequantize(stored.quantize(clean[name]))}
        for output, found in model.rerun(clean, {writers[name]: lambda _: rounded}).items():
            errors[name][output] += distance(clean[output], found).mse

    probes = int(np.clip(_MOST_WORK / (float_work(graph) * len(names) / 2 + 1), 1, _MOST_PROBES))
    errors = {name: dict.fromkeys(graph.outputs, 0.0) for name in names}
    for done, feeds in enumerate(data.calibration[:probes]):
        clean = model.run(feeds)
        for index, _ in enumerate(map_in_order(partial(measure, clean), names, data.job.threads)):
            data.job.report("Ranking the layers", done * len(names) + index, probes * len(names))
            if not data.has_time():
                return errors
    return errors
