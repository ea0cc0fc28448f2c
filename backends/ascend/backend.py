"""The `ascend` backend: the simulated ATC, then the simulated pyACL."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from npubench.backends.ascend.options import AscendOptions
from npubench.backends.base import Artifact, Backend, Facts, Inspection, Inspector, Session
from npubench.errors import UnsupportedError
from npubench.findings import Finding
from npubench.models.data.dataset import Dataset
from npubench.models.model import Model

_OM = "model.om"
# The float graph, from which `inspect` lowers again with taps.
_SOURCE = "source.onnx"


class AscendBackend(Backend[AscendOptions]):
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
        findings = compile_om([((), model.graph)], self.options, folder / _OM).findings
        if refusal := opset_refusal(model, self.options.soc):
            findings += (Finding("atc-would-refuse", f"ATC would refuse this file. {refusal}"),)
        (folder / _SOURCE).write_bytes(to_proto(model.graph).SerializeToString())
        facts: Facts = {"precision_mode": self.options.precision_mode, "overflow_mode": self.options.overflow}
        return Artifact(folder, (_OM,), facts, findings)

    def load(self, artifact: Artifact) -> Session:
        return _Session(artifact.folder / _OM, self.threads)

    def inspect(self, artifact: Artifact, taps: Sequence[str] = ()) -> Inspector:
        return _Inspector(artifact.folder / _SOURCE, self.options, taps, self.threads)


class _Session(Session):
    def __init__(self, path, threads):
        from npubench.backends.ascend.om import OmFile
        from npubench.backends.ascend.program import Program

        self.program = Program(OmFile(path.read_bytes(), str(path)), threads)

    def run(self, feeds):
        gear = self.program.header.gears[0]
        results = self.program.run(gear, [feeds[port.name] for port in gear.inputs])
        return {port.name: y for port, y in zip(gear.outputs, results, strict=True)}

    def close(self):
        del self.program


class _Inspector(Inspector):
    def __init__(self, path, options, taps, threads):
        import onnx

        from npubench.backends.ascend.atc.precision import read_precision
        from npubench.models.serde import from_proto, infer_specs
        from npubench.quant.targets.ascend.execution import Simulation

        graph = infer_specs(from_proto(onnx.load(path)))
        self.simulation = Simulation(graph, read_precision(options, graph), taps, threads=threads)

    def run(self, feeds: Mapping) -> Inspection:
        return Inspection(*self.simulation.run(feeds))
