"""The accuracy pass: the same samples through every backend, each with its own recurrent state."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from npubench.bench.harness.label_fit import LabelFit
from npubench.bench.harness.lane import Lane
from npubench.bench.harness.pictures import render, write_picture
from npubench.bench.harness.reference import Reference
from npubench.bench.harness.saved_outputs import SavedOutputs
from npubench.bench.harness.scorecard import Scorecard
from npubench.bench.harness.signing import Signer
from npubench.bench.harness.task_scores import score_task
from npubench.bench.progress import Progress
from npubench.bench.settings import RunSettings
from npubench.bench.workers.host import Host
from npubench.bench.workload.prepared import PreparedWorkload
from npubench.findings import Finding
from npubench.models.data.dataset import Sample
from npubench.models.graph import Array, Tensors
from npubench.quant.calibration.input_ranges import RangeCheck
from npubench.quant.metrics.tasks import Scores
from npubench.reports.result import Signature

# A backend takes several samples in a row while its weights are in the processor's cache.
_CHUNK_SAMPLES = 16
_CHUNK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class _Answer:
    """The reference's work on one sample. `sample` holds the reference's own state."""

    index: int
    sample: Sample
    outputs: Tensors
    scores: Scores


class Entry:
    """One backend's part in the accuracy pass."""

    def __init__(self, lane: Lane, workload: PreparedWorkload, limit: int) -> None:
        assert lane.compiled
        assert lane.description
        self.lane, self.limit = lane, limit
        self.card = Scorecard(workload)
        self.signatures: list[Signature] = []
        self.state: Tensors = {}
        self.saved: SavedOutputs | None = None
        self.picture: Array | None = None
        #: Kept where the reference has no row to hold it.
        self.reference_picture: Array | None = None
        self.watches_overflow = lane.description.hides_overflow
        self.ranges = RangeCheck(lane.compiled.input_ranges if lane.description.calibrates else {})
        self.label_fit = LabelFit(workload)
        self._available = len(workload.evaluation)

    def context_findings(self) -> Iterator[Finding]:
        yield from self.ranges.findings()
        yield from self.label_fit.findings()
        if self.limit < self._available:
            yield Finding(
                "fewer-samples", f"Held to the first {self.limit:,} of {self._available:,} samples.", "note"
            )

    def write_files(self, folder: Path) -> dict[str, str]:
        files = {}
        if self.picture is not None:
            files["picture"] = f"pictures/{self.lane.backend}.png"
            write_picture(self.picture, folder / files["picture"])
        if self.reference_picture is not None:
            files["reference_picture"] = "pictures/reference.png"
            write_picture(self.reference_picture, folder / files["reference_picture"])
        if self.saved:
            files["outputs"] = f"outputs/{self.lane.backend}.npz"
            self.saved.write(folder / files["outputs"])
        return files


class Evaluation:
    def __init__(
        self, workload: PreparedWorkload, reference: Reference, lanes: list[Lane], settings: RunSettings
    ) -> None:
        self._workload, self._reference = workload, reference
        self._reference_state: Tensors = {}
        available = len(workload.evaluation)
        self.entries = {
            lane: Entry(lane, workload, settings.sample_limit(lane.backend, available)) for lane in lanes
        }
        limits = [entry.limit for entry in self.entries.values()]
        self._samples = max(limits, default=0)
        # Every picture shows one sample: for a sequence, the latest frame that all backends reach.
        self._pictured = min(limits, default=0) - 1 if workload.state else 0

    def save_outputs(self, folder: Path, files: ExitStack) -> None:
        for entry in self.entries.values():
            entry.saved = SavedOutputs(folder, files)

    def run(self, progress: Progress) -> None:
        progress.step("Comparing outputs", 0, self._samples)
        for chunk in _chunks(self._answers()):
            for entry in self.entries.values():
                if entry.lane.ok:
                    with entry.lane.attempt():
                        for answer in chunk:
                            if answer.index < entry.limit:
                                self._score(entry, answer)
            progress.step("Comparing outputs", chunk[-1].index + 1, self._samples)

    def _answers(self) -> Iterator[_Answer]:
        task, labels = self._workload.task, self._workload.labels
        signer = Signer(self._workload)
        for index, sample in enumerate(islice(self._workload.evaluation, self._samples)):
            sample = replace(sample, feeds=sample.feeds | sample.carried(self._reference_state))
            outputs = self._reference.run(sample.feeds)
            self._reference_state = self._next_state(outputs)
            signer.add(outputs)
            for entry in self.entries.values():
                if entry.limit == index + 1:
                    entry.signatures = signer.signatures()
            scores = (
                score_task(task, outputs, np.asarray(labels[index])) if task and labels is not None else {}
            )
            yield _Answer(index, sample, outputs, scores)

    def _next_state(self, outputs: Tensors) -> Tensors:
        return {name: outputs[source] for name, source in self._workload.state.items()}

    def _score(self, entry: Entry, answer: _Answer) -> None:
        task, labels, is_reference = (
            self._workload.task,
            self._workload.labels,
            entry.lane is self._reference.lane,
        )
        outputs = answer.outputs if is_reference else self._run(entry, answer)
        entry.card.add(answer.outputs, outputs)
        entry.ranges.add(answer.sample.feeds)
        entry.label_fit.add(answer.index, answer.outputs)
        if entry.saved:
            entry.saved.add(outputs)
        if task is None:
            return
        if answer.index == self._pictured:
            entry.picture = render(task, outputs)
            if self._reference.lane not in self.entries:
                entry.reference_picture = render(task, answer.outputs)
        if is_reference:
            entry.card.task.add(answer.scores, answer.scores)
        elif labels is not None:
            entry.card.task.add(score_task(task, outputs, np.asarray(labels[answer.index])), answer.scores)
        elif task.kind != "classification":
            entry.card.task.add(score_task(task, outputs, answer.outputs[task.output]), {})

    def _run(self, entry: Entry, answer: _Answer) -> Tensors:
        lane = entry.lane
        feeds = lane.feeds(answer.sample) | answer.sample.carried(entry.state)
        outputs = lane.run(feeds)
        taps = sorted(lane.loaded.decodes)
        if (taps or entry.watches_overflow) and (seen := lane.worker.call(Host.inspect, feeds, taps)):
            entry.card.add_overflows(seen.overflows)
            if seen.tensors:
                floats = answer.sample.feeds
                pixels = {name: tap.astype(floats[name].dtype) for name, tap in seen.tensors.items()}
                entry.card.add_split(answer.outputs, self._reference.run(floats | pixels), outputs)
        entry.state = self._next_state(outputs)
        return outputs


def _chunks(answers: Iterable[_Answer]) -> Iterator[list[_Answer]]:
    chunk: list[_Answer] = []
    size = 0
    for answer in answers:
        chunk.append(answer)
        size += sum(tensor.nbytes for tensor in (*answer.sample.feeds.values(), *answer.outputs.values()))
        if len(chunk) == _CHUNK_SAMPLES or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
