"""How much each tensor's storage, alone, costs the model's outputs."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from npubench.models.graph import Tensors
from npubench.quant.analysis.fused_layers import input_sites, layer_site
from npubench.quant.analysis.layerwise import Layerwise
from npubench.quant.analysis.work import float_work
from npubench.quant.calibration.observers import map_in_order
from npubench.quant.metrics.outputs import distance
from npubench.quant.targets.noe.plan import QuantPlan
from npubench.quant.tuning.trials import Trials

# In multiply-accumulates, for all the reruns together.
_MOST_WORK = 3e11
_MOST_PROBES = 3


def storage_effects(plan: QuantPlan, names: Sequence[str], trials: Trials) -> dict[str, dict[str, float]]:
    """For each tensor, the squared error that its rounding and clipping add to each output."""
    graph = plan.network.graph
    layers = [layer_site(graph, layer.name, layer.source, layer.outputs) for layer in plan.network.layers]
    sites = [*input_sites(graph), *layers]
    model = Layerwise(graph, sites, trials.threads)
    writers = {name: index for index, site in enumerate(sites) for name in site.outputs}

    def measure(clean: Tensors, name: str) -> None:
        if not clean[name].size:
            return
        stored = plan.formats[name]
        rounded = {name: stored.dequantize(stored.quantize(clean[name]))}
        for output, found in model.rerun(clean, {writers[name]: lambda _: rounded}).items():
            effects[name][output] += distance(clean[output], found).mse

    probes = int(np.clip(_MOST_WORK / (float_work(graph) * len(names) / 2 + 1), 1, _MOST_PROBES))
    effects = {name: dict.fromkeys(graph.outputs, 0.0) for name in names}
    for done, feeds in enumerate(trials.fitting[:probes]):
        clean = model.run(feeds)
        for index, _ in enumerate(map_in_order(partial(measure, clean), names, trials.threads)):
            trials.report("Ranking the layers", done * len(names) + index, probes * len(names))
            if not trials.budget.allows(trials.trial_seconds):
                return effects
    return effects
