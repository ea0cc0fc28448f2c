"""Raising the fewest, cheapest layers above int8 until a goal holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from npubench.models.graph import Graph
from npubench.quant.calibration.statistics import Statistics
from npubench.quant.targets.noe.network import LayerGraph
from npubench.quant.targets.noe.rules import Output
from npubench.quant.tuning.candidate import Build, Design, build
from npubench.quant.tuning.editing import wiring
from npubench.quant.tuning.scoring import Goal, Score
from npubench.quant.tuning.sensitivity import storage_effects
from npubench.quant.tuning.trials import Attempt, Trial, Trials

#: Each layer's time by name, given the precision of those that are not int8.
Cost = Callable[[Graph, Mapping[str, str]], Mapping[str, float]]

_NAME = "mixed precision"
_MOST_FITS = 6
# A choice that only just meets the goal on a few samples would miss it on others half of the time.
_AIM = 0.85
_WEIGHTS_SHARE = 0.3
_CLOSE_ENOUGH = 0.15


@dataclass(frozen=True)
class _Rung:
    """The layers raised so far, by their outputs, and the share of the activations' error that is left."""

    raised: frozenset[str]
    left: float


def raise_layers(
    design: Design, statistics: dict[str, Statistics], int8: Trial, trials: Trials, goal: Goal, cost: Cost
) -> tuple[Trial | None, Attempt]:
    """`design` has unrounded weights, since rounding has to be done again for each choice of layers."""
    network = design.network
    everything = frozenset([*network.graph.inputs, *(layer.outputs[0] for layer in network.layers)])

    def built(raised: frozenset[str], precision: str) -> Build:
        precisions = dict.fromkeys(raised, precision) | dict(design.precisions)
        return build(replace(design, precisions=precisions), statistics)

    trials.report("Trying higher precisions", 0, None)
    for precision in ("int16", "float16"):
        if not trials.budget.allows(trials.trial_seconds):
            return None, Attempt(_NAME, False, None, "no time was left")
        whole = built(everything, precision)
        best = Trial(whole, trials.judge(whole.plan))
        if goal.excess(best.score) <= 1:
            break
    else:
        return None, Attempt(_NAME, False, best.score, "the goal is missed even with every layer in float16")

    rungs = [*_ladder(build(design, statistics), precision, int8.score, trials, cost), _Rung(everything, 0)]
    aim, seconds = max(_AIM, goal.excess(best.score)), 3 * trials.trial_seconds
    low, high, start = 0, len(rungs) - 1, max(goal.excess(int8.score), 1.01)
    # Errors add up, so the excess falls in step with the share that is left, down to that of the weights.
    slope = start * (1 - _WEIGHTS_SHARE)
    for _ in range(_MOST_FITS):
        if high - low <= max(1, high * _CLOSE_ENOUGH) or not trials.budget.allows(seconds):
            break
        predicted = (index for index in range(len(rungs)) if start - slope * (1 - rungs[index].left) <= aim)
        guess = next(predicted, high)
        if guess >= high < len(rungs) - 1:
            break
        # A few tensors usually hold most of the error, and one miss says little of the slope.
        guess = max(low + 1, min(guess, high - 1, 4 * low - 2 if low else guess))
        began, raised = trials.budget.spent, rungs[guess].raised
        description = f"Rounding again, with {len(raised)} layers in {precision}"
        trial = trials.fitted(built(raised, precision), description)
        seconds, excess = trials.budget.spent - began, goal.excess(trial.score)
        slope = (start - excess) / max(1 - rungs[guess].left, 1e-9)
        if excess <= aim:
            high, best = guess, trial
        else:
            low = guess
    return best, Attempt(_NAME, True, best.score, f"{len(rungs[high].raised)} layers in {precision}")


def _ladder(plain: Build, precision: str, errors: Score, trials: Trials, cost: Cost) -> list[_Rung]:
    """From no layer up, each rung taking the tensor that removes the most error for the time that it adds."""
    network = plain.plan.network
    needs = {name: layers for name, layers in _needs(network).items() if name not in plain.plan.float_types}
    effects = storage_effects(plain.plan, list(needs), trials)
    gains = {
        name: sum(error / (errors.distances[output].mse + 1e-30) for output, error in own.items()) + 1e-30
        for name, own in effects.items()
    }
    names = {layer.outputs[0]: layer.name for layer in network.layers}
    before, after = (cost(network.graph, dict.fromkeys(names.values(), each)) for each in ("int8", precision))
    # No layer is free, so that of two equal choices the one with fewer layers wins.
    least = 0.1 * sum(before.values()) / len(names)
    prices = {output: max(after.get(name, 0) - before.get(name, 0), least) for output, name in names.items()}
    raised, total = frozenset(plain.design.precisions), sum(gains.values())
    rungs = [_Rung(raised, 1)]
    while gains := {name: gain for name, gain in gains.items() if not needs[name] <= raised}:
        raised |= needs[
            max(gains, key=lambda name: gains[name] / sum(prices.get(x, least) for x in needs[name] - raised))
        ]
        rungs.append(_Rung(raised, sum(gains[name] for name in gains if not needs[name] <= raised) / total))
    return rungs


def _needs(network: LayerGraph) -> dict[str, frozenset[str]]:
    """The layers to raise for each tensor to stay fine: an int8 reader would have it cast down again."""
    graph, readers = network.graph, wiring(network)[1]
    movers = {
        layer.name
        for layer, rule in zip(network.layers, network.rules, strict=True)
        if rule.output is Output.INHERITED
    }
    after: dict[str, set[str]] = {}
    order = [*graph.inputs, *(name for layer in network.layers for name in layer.outputs if name)]
    for name in reversed(order):
        after[name] = {reader.outputs[0] for reader in readers[name]}.union(
            *(
                after[moved]
                for reader in readers[name]
                if reader.name in movers
                for moved in reader.outputs
                if moved
            )
        )
    needs = {name: frozenset({*graph.inputs, *after[name]}) for name in graph.inputs}
    for layer in network.layers:
        if layer.name not in movers:
            needs[layer.outputs[0]] = frozenset({layer.outputs[0], *after[layer.outputs[0]]})
    return {name: layers for name, layers in needs.items() if graph.specs[name].is_float}
