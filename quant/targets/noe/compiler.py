"""From a float graph and calibration data to a plan, and from a plan to a program."""

from collections.abc import Sequence
from pathlib import Path

from npubench.models.data.dataset import Dataset
from npubench.models.graph import Graph
from npubench.models.serde import to_proto
from npubench.quant.core.program import Program
from npubench.quant.core.quant_json import read_ranges
from npubench.quant.targets.noe.lowering import lower
from npubench.quant.targets.noe.network import parse
from npubench.quant.targets.noe.plan import NoePlan, make_plan
from npubench.quant.targets.noe.ranges import choose_ranges, observe
from npubench.quant.targets.noe.settings import Settings


def calibrate(
    graph: Graph, settings: Settings, samples: Dataset, threads: int, ranges: Path | None = None
) -> NoePlan:
    """With `ranges`, a saved quant.json, the samples are not read."""
    network = parse(graph)
    if ranges:
        return make_plan(network, settings, read_ranges(ranges, network))
    return make_plan(
        network, settings, choose_ranges(network, settings, observe(network, settings, samples, threads))
    )


def build_program(plan: NoePlan, taps: Sequence[str] = ()) -> Program:
    """`taps` are layer outputs to give after the model's own."""
    return _program(plan, _lowered(plan, taps))


def build_both(plan: NoePlan, taps: Sequence[str]) -> tuple[Program, Program]:
    """The program without `taps` and with them, from one lowering."""
    tapped = _lowered(plan, taps)
    return _program(plan, tapped.subgraph(plan.network.graph.outputs)), _program(plan, tapped)


def _lowered(plan: NoePlan, taps: Sequence[str]) -> Graph:
    return lower(plan, list(dict.fromkeys([*plan.network.graph.outputs, *taps])))


def _program(plan: NoePlan, lowered: Graph) -> Program:
    return Program(
        to_proto(lowered).SerializeToString(),
        tuple(map(plan.port, lowered.inputs)),
        tuple(map(plan.port, lowered.outputs)),
    )


port = NoePlan.port  # SHIM
