"""The Cix NPU, one layer at a time."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from npubench.models.builder import GraphBuilder
from npubench.models.graph import Array, Graph
from npubench.quant.analysis.fused_layers import FusedLayer, input_sites, layer_site
from npubench.quant.analysis.half import half_storage
from npubench.quant.analysis.target import AnalysisTarget, Diagnosis, LayerEvidence, RunLayer, Storage
from npubench.quant.core.params import QuantParams
from npubench.quant.targets.noe.causes import explain
from npubench.quant.targets.noe.compiler import build_program, port
from npubench.quant.targets.noe.operators import LINEAR
from npubench.quant.targets.noe.plan import QuantPlan
from npubench.quant.targets.noe.program import QuantizedPort, Simulator
from npubench.quant.targets.noe.step import LayerPlan


class NoeTarget(AnalysisTarget):
    def __init__(self, plan: QuantPlan) -> None:
        self.plan, self.graph = plan, plan.network.graph
        layers = [layer_site(self.graph, x.name, x.source, x.outputs) for x in plan.network.layers]
        self.sites = [*input_sites(self.graph), *layers]
        self._steps = {site.outputs: step for site, step in zip(layers, plan.steps, strict=True)}
        self._storages = {name: _storage(port(plan, name)) for site in self.sites for name in site.outputs}

    def storage(self, tensor: str) -> Storage | None:
        return self._storages.get(tensor)

    def lowered(self, site: FusedLayer) -> RunLayer:
        return Simulator(build_program(self.plan.only(self._steps[site.outputs])), threads=1).run

    def with_stored_weights(self, site: FusedLayer) -> Graph | None:
        step = self._steps[site.outputs]
        if step.weights is None or step.layer.op not in (*LINEAR, "BatchNorm", "ScalarMul"):
            return None
        graph = site.graph(self.graph)
        builder = GraphBuilder(graph.opset, reserved=graph.names())
        builder.graph = replace(graph, nodes=[])
        result = _weighted(builder, step)
        if step.layer.activation:
            builder.copy(site.nodes[-1], [result, *site.nodes[-1].inputs[1:]], site.outputs)
        else:
            builder.add("Identity", result, output=site.tensor)
        return builder.finish(site.outputs)

    def explain(self, site: FusedLayer, evidence: LayerEvidence) -> Diagnosis:
        return explain(self.plan, site, self._steps.get(site.outputs), evidence)


def _storage(stored: QuantizedPort) -> Storage | None:
    if stored.format:
        return _integer_storage(stored.format)
    return half_storage(saturate=False) if stored.buffer_dtype == "float16" else None


def _integer_storage(stored: QuantParams) -> Storage:
    step, limits = np.float32(1) / stored.scale, stored.centred_limits

    def store(values: Array) -> Array:
        scaled = np.atleast_1d(np.multiply(values, stored.scale, dtype=np.float32))
        np.clip(np.rint(scaled, out=scaled), *limits, out=scaled)
        scaled *= step
        return scaled.reshape(values.shape).astype(values.dtype, copy=False)

    return Storage(stored.dtype.name, float(limits[0] * step), float(limits[1] * step), store, float(step))


def _weighted(builder: GraphBuilder, step: LayerPlan) -> str:
    """The layer before its activation, with the real weights that its integers and multipliers stand for."""
    assert step.weights
    layer, values = step.layer, step.weights.values
    unit = np.broadcast_to(step.weights.scales.rescale.factor / step.output.scale, len(values))
    gain = (unit * step.formats[0].scale).astype(np.float32)
    gain = gain.reshape(-1, *[1] * (values.ndim - 1))

    def weight(arrange: Callable[[Array], Array] = np.asarray) -> str:
        # Left to ONNX Runtime to multiply out, so that only it holds the floats.
        return builder.add("Mul", builder.cast(arrange(values), np.float32), arrange(gain))

    bias, x = (step.weights.bias * unit).astype(np.float32), layer.inputs[0]
    match layer.op:
        case "Convolution":
            return builder.add("Conv", x, weight(), bias, **layer.attributes)
        case "ConvTranspose":
            groups = (
                (values * gain)
                .reshape(layer.attributes.get("group", 1), -1, *values.shape[1:])
                .swapaxes(1, 2)
            )
            stored = groups.reshape(-1, *groups.shape[2:]).astype(np.float32)
            return builder.add(layer.op, x, stored, bias, **layer.attributes)
        case "FullyConnected":
            return builder.add("Add", builder.add("MatMul", x, weight(np.transpose)), bias)
    along_axis = (-1, *[1] * (len(step.shape) - 1 - layer.axis))
    return builder.add(
        "Add", builder.add("Mul", x, weight(lambda part: part.reshape(along_axis))), bias.reshape(along_axis)
    )
