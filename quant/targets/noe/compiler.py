"""From a float graph and calibration data to a plan, and from a plan to a program."""

from collections.abc import Sequence
from pathlib import Path

from npubench.models.data.dataset import Dataset
from npubench.models.graph import Graph
from npubench.models.serde import to_proto
from npubench.quant.targets.noe.lowering import lower
from npubench.quant.targets.noe.network import parse
from npubench.quant.targets.noe.plan import QuantPlan, make_plan
from npubench.quant.targets.noe.program import Program, QuantizedPort
from npubench.quant.targets.noe.quant_json import read_ranges
from npubench.quant.targets.noe.ranges import choose_ranges, observe
from npubench.quant.targets.noe.settings import Settings

# The NPU has no 64-bit buffers.
_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32"}


def calibrate(
    graph: Graph, settings: Settings, samples: Dataset, threads: int, ranges: Path | None = None
) -> QuantPlan:
    """With `ranges`, a saved quant.json, the samples are not read."""
    network = parse(graph)
    if ranges:
        return make_plan(network, settings, read_ranges(ranges, network, settings))
    return make_plan(
        network, settings, choose_ranges(network, settings, observe(network, settings, samples, threads))
    )


def build_program(plan: QuantPlan, taps: Sequence[str] = ()) -> Program:
    """`taps` are layer outputs to give after the model's own."""
    return _program(plan, _lowered(plan, taps))


def build_both(plan: QuantPlan, taps: Sequence[str]) -> tuple[Program, Program]:
    """The program without `taps` and with them, from one lowering."""
    tapped = _lowered(plan, taps)
    return _program(plan, tapped.subgraph(plan.network.graph.outputs)), _program(plan, tapped)


def _lowered(plan: QuantPlan, taps: Sequence[str]) -> Graph:
    return lower(plan, list(dict.fromkeys([*plan.network.graph.outputs, *taps])))


def _program(plan: QuantPlan, lowered: Graph) -> Program:
    return Program(
        to_proto(lowered).SerializeToString(),
        tuple(port(plan, name) for name in lowered.inputs),
        tuple(port(plan, name) for name in lowered.outputs),
    )


def port(plan: QuantPlan, name: str) -> QuantizedPort:
    spec, stored = plan.network.graph.specs[name], plan.stored_as(name)
    float_type = plan.float_types.get(name)
    plain = "float16" if float_type == "float16" else _NARROWED.get(spec.dtype.name, spec.dtype.name)
    return QuantizedPort(name, spec.shape, spec.dtype.name, stored.dtype.name if stored else plain, stored)
