"""Each layer's effect on the outputs, within a budget that grows only as fast as the model."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count

from npubench.models.graph import Tensors
from npubench.quant.analysis.groups import Group, search
from npubench.quant.analysis.isolation import Probe
from npubench.quant.analysis.layers import LayerFigures, Report, by_effect, shares, worst_few
from npubench.quant.analysis.losses import Loss
from npubench.quant.analysis.reruns import Part, Reruns
from npubench.quant.analysis.target import AnalysisTarget
from npubench.quant.analysis.work import float_work

# In multiply-accumulates: eight probes through ResNet-18.
_WORK = 5.5e11
_FEWEST_RUNS_OF_A_PROBE = 64
_FEWEST_PROBES = 2


def affordable_probes(target: AnalysisTarget) -> int:
    return max(_FEWEST_PROBES, int(_WORK / float_work(target.graph)) // max(len(target.sites), 1))


def measure_sensitivity(
    target: AnalysisTarget,
    layers: Sequence[LayerFigures],
    probes: Sequence[Probe],
    alone: Sequence[Tensors],
    samples: int,
    states: Collection[str],
    threads: int,
    report: Report,
) -> None:
    """Fills in the layers' losses. `alone` is what `measure_own_errors` gave for `probes`."""
    indices = [index for index, site in enumerate(target.sites) if site.tensor]
    at = dict(zip(indices, layers, strict=True))
    suspects = [index for index, layer in at.items() if _has_error(layer)]
    allowed = max(_FEWEST_RUNS_OF_A_PROBE, int(_WORK / float_work(target.graph)) // len(probes))
    reruns, found = Reruns(target, probes, alone, samples, states, threads), dict[tuple[Group, Part], Loss]()
    done, total = count(1), min(allowed, len(suspects)) * len(probes)

    def on_run() -> None:
        report("Measuring effects on the outputs", min(next(done), total), total)

    def measure(groups: list[Group]) -> dict[Group, float]:
        found.update(reruns.losses([(group, "own") for group in groups], on_run))
        return {group: found[group, "own"].ratio for group in groups}

    for layer in layers:
        layer.loss = Loss(output=target.graph.outputs[0])
    for group in search(suspects, allowed, measure):
        _apportion(found[group, "own"], [at[index] for index in group])

    worst = {(indices[layer.position],): layer for layer in worst_few(by_effect(layers))}
    jobs: list[tuple[Group, Part]] = [(group, "storage") for group in worst]
    found = reruns.losses(jobs + [(group, "clipping") for group in worst if worst[group].meter.clipping_rate])
    for group, layer in worst.items():
        layer.storage_loss = found[group, "storage"].ratio
        layer.clipping_loss = found.get((group, "clipping"), Loss()).ratio


def _has_error(layer: LayerFigures) -> bool:
    """A layer with several outputs has been measured by its first alone."""
    return layer.own is None or layer.own.noise != 0 or len(layer.site.outputs) > 1


def _apportion(loss: Loss, members: Sequence[LayerFigures]) -> None:
    parts = shares([layer.own_ratio for layer in members]) if len(members) > 1 else [1.0]
    for layer, share in zip(members, parts, strict=True):
        layer.loss = replace(loss, ratio=loss.ratio * share if share else 0.0)
        layer.measured = len(members) == 1
