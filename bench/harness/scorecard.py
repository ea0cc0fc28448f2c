"""What one backend's outputs have shown so far, in memory that does not grow with the samples."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from math import ceil
from typing import Any

from npubench.bench.harness.task_scores import TaskScores
from npubench.bench.workload.prepared import PreparedWorkload
from npubench.findings import Finding
from npubench.models.graph import Tensors
from npubench.quant import verdicts
from npubench.quant.metrics.outputs import Distance, OutputMeter, distance, finite_or_none, is_score_vector
from npubench.reports.result import Channel, ErrorSplit, Frame, Output

_MOST_FRAME_POINTS = 1000


class Scorecard:
    def __init__(self, workload: PreparedWorkload) -> None:
        self.samples = 0
        self.task = TaskScores(sequence=bool(workload.state))
        self._workload = workload
        self._meters = {name: _meter(workload, name) for name in workload.model.graph.outputs}
        self._state_outputs = set(workload.state.values())
        self._frames_per_point = ceil(len(workload.evaluation) / _MOST_FRAME_POINTS)
        self._frames: defaultdict[str, list[Distance]] = defaultdict(list)
        self._preprocessing: defaultdict[str, Distance] = defaultdict(Distance)
        self._arithmetic: defaultdict[str, Distance] = defaultdict(Distance)
        self._overflows: Counter[str] = Counter()

    def add(self, reference: Tensors, outputs: Tensors) -> None:
        for name, meter in self._meters.items():
            sample = meter.add(reference[name], outputs[name])
            if self._workload.state:
                if self.samples % self._frames_per_point == 0:
                    self._frames[name].append(Distance())
                self._frames[name][-1] += sample
        self.samples += 1

    def add_split(self, reference: Tensors, on_same_pixels: Tensors, outputs: Tensors) -> None:
        """`on_same_pixels` is the float model's answer to the backend's own preprocessed input."""
        for name in self._meters:
            if reference[name].shape == on_same_pixels[name].shape == outputs[name].shape:
                self._preprocessing[name] += distance(reference[name], on_same_pixels[name])
                self._arithmetic[name] += distance(on_same_pixels[name], outputs[name])

    def add_overflows(self, counts: Mapping[str, int]) -> None:
        self._overflows.update(counts)

    def overflows(self) -> dict[str, int]:
        """In graph order, whichever sample showed each first."""
        order = {node.name: index for index, node in enumerate(self._workload.model.graph.nodes)}
        return dict(sorted(self._overflows.items(), key=lambda item: order.get(item[0], -1)))

    def judged(self) -> list[OutputMeter]:
        return [self._meters[name] for name in judged_outputs(self._workload, self.samples)]

    def findings(self) -> Iterator[Finding]:
        for meter in self._meters.values():
            yield from verdicts.validity_findings(meter)
        yield from verdicts.overflow_findings(self.overflows())
        for meter in self.judged():
            yield from verdicts.accuracy_findings(meter)
            yield from verdicts.drift_findings(meter.name, self._frames[meter.name])

    def outputs(self) -> list[Output]:
        return [self._output(meter) for meter in self._meters.values()]

    def _output(self, meter: OutputMeter) -> Output:
        name, worst, dead, split = meter.name, None, [], None
        if (channels := meter.channels) and meter.finite:
            dead, index = channels.dead(), channels.worst()
            worst = Channel(axis=channels.axis, index=index, sqnr_db=channels.sqnr_db(index))
        if name in self._preprocessing:
            split = ErrorSplit(
                preprocessing_mse=finite_or_none(self._preprocessing[name].mse),
                arithmetic_mse=finite_or_none(self._arithmetic[name].mse),
            )
        scored = meter.worst_sample is not None
        return Output(
            name=name,
            **_figures(meter.total),
            max_error=finite_or_none(meter.max_error) if scored else None,
            worst_sample=meter.worst_sample,
            worst_sample_mse=finite_or_none(meter.worst_sample_mse) if scored else None,
            worst_channel=worst,
            dead_channels=dead,
            centred_cosine=meter.centred_cosine,
            spread_ratio=meter.spread_ratio,
            top1_agreement=meter.top1_hits / meter.rankings if meter.rankings else None,
            top5_agreement=meter.top5_hits / meter.rankings if meter.rankings else None,
            non_finite=meter.non_finite,
            is_state=name in self._state_outputs,
            frames=[
                Frame(index=point * self._frames_per_point, **_figures(frame))
                for point, frame in enumerate(self._frames[name])
            ],
            split=split,
        )


def judged_outputs(workload: PreparedWorkload, samples: int) -> list[str]:
    """A state matters only by what it does to the other outputs, once a later frame can show that."""
    names = list(dict.fromkeys(workload.model.graph.outputs))
    shown = [name for name in names if name not in workload.state.values()]
    return shown if shown and samples > 1 else names


def _meter(workload: PreparedWorkload, name: str) -> OutputMeter:
    spec, task = workload.reference.graph.specs.get(name), workload.task
    if spec is None:
        return OutputMeter(name, None)
    if is_score_vector(spec.shape) and spec.is_float and name not in workload.state.values():
        return OutputMeter(name, spec.shape, score_rows=1)
    batched_scores = task and (task.kind, task.output) == ("classification", name) and len(spec.shape) > 1
    return OutputMeter(name, spec.shape, score_rows=spec.shape[0] if batched_scores else 0)


def _figures(total: Distance) -> dict[str, Any]:
    return {
        "cosine": finite_or_none(total.cosine),
        "mse": finite_or_none(total.mse),
        "sqnr_db": finite_or_none(total.sqnr_db),
    }
