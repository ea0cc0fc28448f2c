"""Measuring each layer's own error and its effect on the outputs, and explaining the worst."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count as counter
from math import inf

from npubench.models.executor import Executor
from npubench.models.graph import Tensors
from npubench.quant.analysis.groups import Group, search
from npubench.quant.analysis.isolation import Isolation, Probe
from npubench.quant.analysis.layers import LayerFigures, add_histograms, shares, worst_few
from npubench.quant.analysis.losses import Loss, noise_ratio
from npubench.quant.analysis.meters import Baseline, channel_levels
from npubench.quant.analysis.target import Cause, Evidence, Storage, Target
from npubench.quant.analysis.work import float_work
from npubench.quant.calibration import map_in_order
from npubench.quant.metrics import Distance

Report = Callable[[str, int, int], None]

# In multiply-accumulates: about ten seconds of one core.
_WORK_FOR_EFFECTS = 5e11
_FEWEST_RUNS_OF_A_PROBE = 64
_FEWEST_PROBES = 2
_UNROUNDED = Storage("float32", -inf, inf, lambda values: values)


class Investigation:
    """Fills in the figures of layers taken alone. `layers` are those of `target` that have a float output."""

    def __init__(
        self,
        target: Target,
        layers: Sequence[LayerFigures],
        probes: Sequence[Probe],
        states: Collection[str],
        threads: int,
        report: Report,
    ) -> None:
        self._target, self._probes, self._threads, self._report = target, probes, threads, report
        self._isolation = Isolation(target, states, threads)
        self._layers = dict(zip(self._isolation.layers, layers, strict=True))
        self.effect_probes: Sequence[Probe] = ()

    def measure_own_errors(self) -> None:
        weighted = [
            (layer, executor) for layer in self._layers.values() if (executor := self._weighted(layer))
        ]
        for done, probe in enumerate(self._probes):
            self._report("Running each layer alone", done, len(self._probes))
            clean = self._isolation.floats(probe)
            add_histograms(list(self._layers.values()), clean, self._threads)
            for index, found in self._isolation.own_errors(probe, clean).items():
                self._layers[index].own = (self._layers[index].own or Distance()) + found
            list(map_in_order(partial(_add_weight_error, clean), weighted, self._threads))

    def measure_effects(self, every_probe: bool) -> None:
        """Unless `every_probe`, a large model gets fewer of them."""
        graph, suspects = self._target.graph, [i for i, layer in self._layers.items() if _has_error(layer)]
        runs = int(_WORK_FOR_EFFECTS / float_work(graph))
        count = len(self._probes) if every_probe else max(_FEWEST_PROBES, runs // max(len(suspects), 1))
        self.effect_probes = probes = self._probes[:count]
        allowed = max(_FEWEST_RUNS_OF_A_PROBE, runs // len(probes))
        found: dict[Group, Loss] = {}
        done, total = counter(1), min(allowed, len(suspects)) * len(probes)

        def measure(groups: list[Group]) -> dict[Group, float]:
            found.update(self._isolation.losses(groups, probes, on_run=on_run))
            return {group: found[group].ratio for group in groups}

        def on_run() -> None:
            self._report("Measuring effects on the outputs", min(next(done), total), total)

        for layer in self._layers.values():
            layer.loss = Loss(output=graph.outputs[0])
        for group in search(suspects, allowed, measure):
            members, loss = [self._layers[index] for index in group], found[group]
            parts = shares([layer.own_ratio for layer in members]) if len(group) > 1 else [1.0]
            for layer, share in zip(members, parts, strict=True):
                layer.loss = replace(loss, ratio=loss.ratio * share if share else 0.0)
                layer.measured = len(group) == 1

    def ranked(self) -> list[tuple[LayerFigures, float]]:
        """By effect, or by own error if effects were not measured. Ties go to the earlier layer."""
        amounts = [(x, x.loss.ratio if x.loss else x.own_ratio) for x in self._layers.values()]
        return sorted(amounts, key=lambda pair: -pair[1])

    def explain(self, overflows: Mapping[str, int]) -> None:
        worst = {layer.position for layer in worst_few(self.ranked())}
        chosen = {index: layer for index, layer in self._layers.items() if layer.position in worst}
        rounded = self._isolation.losses(
            [(index,) for index in chosen], self.effect_probes, storage_only=True
        )
        samples = [
            {index: clean[layer.site.tensor] for index, layer in chosen.items()}
            for clean in map(self._isolation.floats, self._probes if chosen else ())
        ]
        for index, layer in chosen.items():
            meter = layer.meter
            part, whole = (
                (rounded[index,].ratio, layer.loss.ratio)
                if layer.loss
                else (noise_ratio(meter.activation.sqnr_db) if meter.storage else 0, layer.own_ratio)
            )
            evidence = Evidence(
                storage=meter.storage or _UNROUNDED,
                storage_share=1.0 if part >= whole else part / whole,
                storage_mse=meter.activation.mse,
                clipping_rate=meter.clipping_rate,
                peak=meter.peak,
                levels=channel_levels([sample[index] for sample in samples]),
                overflows=overflows.get(layer.site.name, 0),
            )
            decoded = not layer.site.nodes and layer.site.tensor in self._probes[0].decoded
            layer.cause = _PREPROCESSING if decoded else self._target.explain(layer.site, evidence)

    def _weighted(self, layer: LayerFigures) -> Executor | None:
        graph = self._target.with_stored_weights(layer.site) if layer.site.nodes else None
        return Executor(graph, threads=1) if graph else None


_PREPROCESSING = Cause(
    "preprocessing",
    "The chip decodes, resizes and normalises this picture itself, and its pixels differ from the "
    "reference's.",
    "Check the AIPP file's mean, scale and channel order against --mean, --std and --channels.",
)


def _add_weight_error(clean: Tensors, weighted: tuple[LayerFigures, Executor]) -> None:
    layer, executor = weighted
    tensor = layer.site.tensor
    result = executor.run({name: clean[name] for name in layer.site.inputs})[tensor]
    layer.weight = (layer.weight or Distance()) + Baseline(clean[tensor]).distance(result)


def _has_error(layer: LayerFigures) -> bool:
    """A layer with several outputs is measured by its first alone."""
    return layer.own is None or layer.own.noise != 0 or len(layer.site.outputs) > 1
