"""The signature of the float model's own answers, by which a gate sees that the model itself has changed."""

from npubench.bench.workload.prepared import PreparedWorkload
from npubench.models.graph import Array, Tensors
from npubench.quant.judge import judged_outputs
from npubench.quant.metrics.sketch import OutputSketch
from npubench.reports.result import SKETCH_SIZE, Signature


class Signer:
    """Sketches the float model's answers. The run says later which of them labels vouch for."""

    def __init__(self, workload: PreparedWorkload) -> None:
        self._workload, self._samples = workload, 0
        specs = workload.reference.graph.specs
        self._shapes = {it: specs[it].shape if it in specs else None for it in workload.model.graph.outputs}
        self._sketches = {name: OutputSketch(SKETCH_SIZE, shape) for name, shape in self._shapes.items()}

    def add(self, outputs: Tensors) -> None:
        self._samples += 1
        for name in judged_outputs(self._shapes, self._workload.state, self._samples):
            self._sketches[name].add(outputs[name])

    def signatures(self) -> list[Signature]:
        """Of the samples so far."""
        return [
            self._signature(name)
            for name in judged_outputs(self._shapes, self._workload.state, self._samples)
        ]

    def _signature(self, name: str) -> Signature:
        sketch, shape = self._sketches[name], self._shapes[name]
        return Signature(
            output=name,
            shape=None if shape is None else list(shape),
            ids=sketch.ids,
            labelled=False,
            values=_spelt(sketch.values),
            variation=_spelt(sketch.variation),
            channels=None if sketch.channels is None else _spelt(sketch.channels),
            classes=None if sketch.classes is None else _spelt(sketch.classes),
        )


def _spelt(sketch: Array) -> str:
    return " ".join(f"{number:.3g}" for number in sketch)
