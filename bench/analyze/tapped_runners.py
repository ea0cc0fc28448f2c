"""A backend's whole run with its layers' outputs showing."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from npubench.backends.ascend.atc.precision import read_precision
from npubench.backends.ascend.options import AscendOptions
from npubench.backends.base import Artifact, Facts, Inspection
from npubench.backends.ncnn.options import NcnnArmOptions
from npubench.backends.noe.options import BaseNoeOptions
from npubench.backends.registry import parse_options
from npubench.bench.analyze.backend import loaded
from npubench.bench.harness.lane import Lane
from npubench.bench.workers.host import Host
from npubench.bench.workload.prepared import PreparedWorkload
from npubench.errors import InputError
from npubench.findings import Finding
from npubench.models.data.dataset import Sample
from npubench.models.graph import Array, Graph, Tensors
from npubench.quant.analysis.fused_layers import FusedLayer, input_sites, sites_ending_at
from npubench.quant.analysis.target import AnalysisTarget
from npubench.quant.calibration.input_ranges import Bounds
from npubench.quant.calibration.statistics import Detail, Statistics
from npubench.quant.targets.ascend.analysis import AscendTarget
from npubench.quant.targets.noe.analysis import NoeTarget
from npubench.quant.targets.noe.compiler import build_both, calibrate, port
from npubench.quant.targets.noe.findings import plan_findings
from npubench.quant.targets.noe.network import parse
from npubench.quant.targets.noe.plan import make_plan
from npubench.quant.targets.noe.program import Simulator
from npubench.quant.targets.noe.ranges import choose_ranges, observe
from npubench.quant.verdicts import CLOSE_DB, MATCH_DB

_MOST_VALUES_SIDE_BY_SIDE = 2e7


def threads_for_each(graph: Graph, threads: int) -> int:
    """The backend and the float model use cores best side by side, but then several samples are in memory."""
    values = sum(graph.specs[name].size for name in graph.producers() if name in graph.specs)
    return max(1, threads // 2) if values <= _MOST_VALUES_SIDE_BY_SIDE else threads


class TappedRunner(ABC):
    """`sites` have a float output, and `graph` computes them in float. With no `target`, a layer cannot be
    run alone. An SQNR under `diverged_db` is more than the backend's number format explains."""

    graph: Graph
    sites: list[FusedLayer]
    target: AnalysisTarget | None = None
    artifact: Artifact | None = None
    kind: Literal["measured", "simulator"]
    calibrates: bool
    options: Facts
    findings: list[Finding]
    input_ranges: Bounds
    decodes: frozenset[str] = frozenset()
    diverged_db: float = MATCH_DB

    @abstractmethod
    def start(self, sample: Sample) -> Tensors:
        """Get ready for `tapped`, and give the sample's outputs without any taps."""

    @abstractmethod
    def tapped(self, sample: Sample, state: Tensors) -> Inspection: ...

    def real(self, name: str, tapped: Array) -> Array:
        """A tap may come as the backend stores it, which takes less memory. Inputs and outputs never do."""
        return tapped

    def release(self) -> None:  # noqa: B027 - a worker's memory goes with the worker
        """Free what only `tapped` needs."""


@contextmanager
def open_view(
    backend: str,
    workload: PreparedWorkload,
    settings: Mapping[str, Any],
    threads: int,
    timeout: float,
    sweep: bool,
) -> Iterator[TappedRunner]:
    options = parse_options(backend, settings)
    if isinstance(options, BaseNoeOptions):
        yield NoeView(workload, options, threads, sweep)
        return
    with loaded(backend, workload, settings, threads, timeout) as lane:
        graph = workload.model.graph
        assert lane.compiled
        target: AnalysisTarget | None = None
        if isinstance(options, AscendOptions):
            target = AscendTarget(graph, read_precision(options, graph))
        elif isinstance(options, NcnnArmOptions) and not options.bf16_storage:
            from npubench.backends.ncnn.arm_analysis import ArmTarget

            target = ArmTarget(graph, lane.compiled.artifact.folder, options)
        yield _WorkerView(lane, graph, next(iter(workload.evaluation)), target)


class NoeView(TappedRunner):
    """Built here rather than by the backend, so that one calibration serves the analysis and the sweep."""

    target: NoeTarget
    kind, calibrates, diverged_db = "simulator", True, CLOSE_DB

    def __init__(
        self, workload: PreparedWorkload, options: BaseNoeOptions, threads: int, sweep: bool
    ) -> None:
        graph, settings = workload.model.graph, options.settings()
        self._threads = threads_for_each(graph, threads)
        self.statistics: dict[str, Statistics] = {}
        if options.ranges:
            plan = calibrate(graph, settings, workload.calibration, threads, options.ranges)
        else:
            network, detail = parse(graph), Detail.HISTOGRAM if sweep else Detail.EXTREMES
            self.statistics = observe(network, settings, workload.calibration, threads, detail)
            plan = make_plan(network, settings, choose_ranges(network, settings, self.statistics))
        self.target = NoeTarget(plan)
        self.graph, self.sites = self.target.graph, [site for site in self.target.sites if site.tensor]
        self.options = options.model_dump(mode="json", exclude_none=True) | plan.settings.describe()
        self.findings = [*options.findings(), *plan_findings(plan)]
        self.input_ranges = {
            name: (seen.smallest.item(), seen.largest.item())
            for name, seen in self.statistics.items()
            if name in graph.inputs
        }
        self._simulator: Simulator | None = None
        self._taps = [site.tensor for site in self.sites if site.nodes]
        self._inner = {name: port(plan, name) for name in self._taps if name not in graph.outputs}

    def start(self, sample: Sample) -> Tensors:
        plain, tapped = build_both(self.target.plan, self._taps)
        self._simulator = Simulator(tapped, self._threads)
        return Simulator(plain, self._threads).run(sample.feeds)

    def tapped(self, sample: Sample, state: Tensors) -> Inspection:
        assert self._simulator
        feeds, ports = sample.feeds | state, self._simulator.inputs
        buffers = {end.name: end.encode(feeds[end.name]) for end in ports}
        seen = buffers | self._simulator.execute(buffers)
        ends = (end for end in (*ports, *self._simulator.outputs) if end.name not in self._inner)
        return Inspection(seen | {end.name: end.decode(seen[end.name]) for end in ends})

    def real(self, name: str, tapped: Array) -> Array:
        return self._inner[name].decode(tapped) if name in self._inner else tapped

    def release(self) -> None:
        self._simulator = None


class _WorkerView(TappedRunner):
    def __init__(self, lane: Lane, graph: Graph, first: Sample, target: AnalysisTarget | None) -> None:
        assert lane.description
        assert lane.compiled
        self._lane, self.graph, self.target = lane, graph, target
        self.kind, self.calibrates = lane.description.latency_kind, lane.description.calibrates
        self.options, self.findings = lane.description.options, list(lane.compiled.artifact.findings)
        self.input_ranges = lane.compiled.input_ranges if self.calibrates else {}
        self.artifact, self.decodes = lane.compiled.artifact, lane.loaded.decodes
        candidates = (
            [site.tensor for site in target.sites if site.tensor]
            if target
            else [*graph.inputs, *graph.producers()]
        )
        self._taps = list(dict.fromkeys([*candidates, *graph.outputs]))
        sites = target.sites if target else self._stored_sites(first)
        self.sites = [site for site in sites if site.tensor]

    def _stored_sites(self, first: Sample) -> list[FusedLayer]:
        stored = self.tapped(first, {}).tensors
        inputs = [site for site in input_sites(self.graph) if site.tensor in stored]
        return [*inputs, *sites_ending_at(self.graph, stored)]

    def tapped(self, sample: Sample, state: Tensors) -> Inspection:
        seen = self._lane.worker.call(Host.inspect, self._lane.feeds(sample) | state, self._taps)
        if seen is None:
            raise InputError(
                f"The backend {self._lane.backend} does not show its layers. Analyse noe, ascend, "
                "ncnn-arm, ncnn-cpu or ncnn-gpu."
            )
        return seen

    def start(self, sample: Sample) -> Tensors:
        return self._lane.run(self._lane.feeds(sample))
