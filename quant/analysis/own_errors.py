"""Each layer's own error. All probes pass one layer before the next is built, which keeps memory small."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from npubench.models.executor import Executor
from npubench.models.graph import Tensors
from npubench.quant.analysis.alone import LoneLayer, Probe, weights
from npubench.quant.analysis.layers import LayerFigures, Report
from npubench.quant.analysis.losses import repeated
from npubench.quant.analysis.meters import Baseline
from npubench.quant.analysis.sites import Site, last_readers
from npubench.quant.analysis.target import Target
from npubench.quant.calibration import map_in_order
from npubench.quant.metrics import Distance


def measure_own_errors(
    target: Target,
    layers: Sequence[LayerFigures],
    probes: Sequence[Probe],
    samples: int,
    threads: int,
    report: Report,
) -> None:
    """Fills in each layer's own and weight error, and its profile."""

    def build(site: Site) -> tuple[LoneLayer, Executor | None]:
        rounded = target.with_stored_weights(site) if site.nodes and site.tensor else None
        return LoneLayer(target, site), Executor(rounded, threads=1) if rounded else None

    figures, last = {layer.site.tensor: layer for layer in layers}, last_readers(target.sites)
    live, counts = [dict(probe.feeds) for probe in probes], weights(probes, samples)
    with ThreadPoolExecutor(threads) as pool:
        for index, (lone, rounded) in enumerate(map_in_order(build, target.sites, 1)):
            report("Running each layer alone", index, len(target.sites))
            layer = figures.get(lone.site.tensor)
            found = list(pool.map(partial(_step, lone, rounded, layer), live, probes))
            if layer:
                layer.own, weight = (
                    sum(map(repeated, each, counts), Distance()) for each in zip(*found, strict=True)
                )
                layer.weight = weight if rounded else None
            for name in (
                name for name in (*lone.site.inputs, *lone.site.outputs) if last.get(name, -1) <= index
            ):
                for clean in live:
                    clean.pop(name, None)


def _step(
    lone: LoneLayer, rounded: Executor | None, layer: LayerFigures | None, clean: Tensors, probe: Probe
) -> tuple[Distance, Distance]:
    site = lone.site
    clean |= lone.in_float(clean)
    if layer is None:
        return Distance(), Distance()
    layer.profile.add(clean[site.tensor])
    baseline = Baseline(clean[site.tensor])
    own = baseline.distance(lone.with_own_error(clean, probe)[site.tensor])
    if rounded is None:
        return own, Distance()
    return own, baseline.distance(rounded.run({name: clean[name] for name in site.inputs})[site.tensor])
