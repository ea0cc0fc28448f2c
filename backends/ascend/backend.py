"""The `ascend` backend: the simulated ATC, then the simulated pyACL."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from npubench.backends.ascend.header import Gear
from npubench.backends.ascend.options import AscendOptions
from npubench.backends.base import Artifact, Backend, Deployment, ExportJob, Facts, Inspector, Session
from npubench.errors import UnsupportedError
from npubench.findings import Finding
from npubench.models.data.dataset import Dataset
from npubench.models.graph import Graph
from npubench.models.model import Model
from npubench.quant.cost.device import device_for
from npubench.quant.targets.ascend.soc import SOCS

if TYPE_CHECKING:
    from npubench.quant.analysis.target import AnalysisTarget
    from npubench.quant.cost.device import Devices
    from npubench.quant.cost.estimate import CostModel
    from npubench.quant.tuning.tuner import Tuner

_OM = "model.om"
# What pyACL does not tell: each tensor's type in the ONNX model, and the image that AIPP expects.
_PORTS = "ports.json"
# The float graph, from which `inspect` lowers again with taps.
_SOURCE = "source.onnx"


class AscendBackend(Backend[AscendOptions]):
    """An Ascend NPU in fp16."""

    name = "ascend"
    options_type = AscendOptions
    latency_kind = "simulator"
    hides_overflow = True

    def probe(self) -> Facts:
        return {"device": f"{self.options.soc_version} (simulated)", "onnxruntime": version("onnxruntime")}

    def compile(self, model: Model, calibration: Dataset, folder: Path) -> Artifact:
        from npubench.backends.ascend.atc.acceptance import operator_refusal, opset_refusal
        from npubench.backends.ascend.atc.compiler import compile_om
        from npubench.models.serde import to_proto

        if refusal := operator_refusal(model):
            raise UnsupportedError(str(refusal))
        header, findings = compile_om([((), model)], self.options, folder / _OM)
        (gear,) = header.gears
        for port in gear.inputs:
            if port.aipp and port.shape[0] > 1:
                raise UnsupportedError(
                    f"Pictures go through DVPP one at a time, so {port.name} needs a batch of 1."
                )
        (folder / _PORTS).write_bytes(TypeAdapter(Gear).dump_json(gear))
        if refusal := opset_refusal(model, self.options.soc):
            findings += (Finding("atc-would-refuse", f"ATC would refuse this file. {refusal}"),)
        (folder / _SOURCE).write_bytes(to_proto(model.graph).SerializeToString())
        facts: Facts = {"precision_mode": self.options.precision_mode, "overflow_mode": self.options.overflow}
        artifact = Artifact(folder, (_OM,), facts, findings)
        return artifact.with_estimate(lambda: self.cost_model(model).estimate())

    def export(self, job: ExportJob) -> Deployment:
        from npubench.backends.ascend.export import export_ascend

        return export_ascend(job, self.options)

    def cost_model(self, model: Model) -> "CostModel":
        from npubench.backends.ascend.atc.precision import read_precision
        from npubench.quant.cost.estimate import NpuCostModel

        options, graph = self.options, model.graph
        plan = read_precision(options, graph).plan(graph)
        precisions = {name: "float16" if formats.reads_fp16 else "float32" for name, formats in plan.items()}
        device = device_for(options.soc_version, options.device_file)
        return NpuCostModel(
            graph, device, precisions, options.insert_op_conf is not None, options.enable_small_channel
        )

    @classmethod
    def devices(cls) -> "Devices":
        from npubench.quant.cost.device import NpuDevices

        return NpuDevices(SOCS, "soc_version")

    def analysis_target(self, graph: Graph, artifact: Artifact) -> "AnalysisTarget":
        from npubench.backends.ascend.atc.precision import read_precision
        from npubench.quant.targets.ascend.analysis import AscendAnalysis

        return AscendAnalysis(graph, read_precision(self.options, graph))

    def tuner(self) -> "Tuner":
        from npubench.backends.ascend.atc.compiler import missing_kernels
        from npubench.backends.ascend.atc.precision import read_precision
        from npubench.quant.targets.ascend.tuning import AscendTuner

        return AscendTuner(partial(read_precision, self.options), missing_kernels)

    def load(self, artifact: Artifact) -> Session:
        from npubench.backends.ascend.session import AscendSession
        from npubench.backends.ascend.simulated import SimulatedDevice

        device = SimulatedDevice(self.options.soc_version, self.threads)
        return AscendSession(device, artifact.folder / _OM, _read_gear(artifact), self.options)

    def inspect(self, artifact: Artifact, taps: Sequence[str] = ()) -> Inspector:
        from npubench.backends.ascend.session import AscendInspector

        return AscendInspector(
            artifact.folder / _SOURCE, _read_gear(artifact), self.options, taps, self.threads
        )


def _read_gear(artifact: Artifact) -> Gear:
    return TypeAdapter(Gear).validate_json((artifact.folder / _PORTS).read_bytes())
