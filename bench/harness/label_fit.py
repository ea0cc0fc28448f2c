"""Whether class labels are numbered as the float model numbers its answers."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from npubench.bench.workload.prepared import PreparedWorkload
from npubench.findings import Finding
from npubench.models.graph import Tensors
from npubench.quant.metrics.intervals import proportion_interval

# Labels are in doubt only while fewer than this share of them are the model's answer.
_FITTING = 0.5
_FEWEST_SAMPLES = 5


class LabelFit:
    """It reads the reference's answers alone, and changes no score."""

    def __init__(self, workload: PreparedWorkload) -> None:
        self._task, self._labels = workload.task, workload.labels
        self._trained = all(finding.code != "untrained-weights" for finding in workload.findings)
        self._pairs: Counter[tuple[int, int]] = Counter()
        self._classes = 0

    def add(self, index: int, reference: Tensors) -> None:
        if self._task and self._task.kind == "classification" and self._labels is not None:
            labels = np.ravel(self._labels[index])
            scores = reference[self._task.output].reshape(len(labels), -1)
            self._classes = scores.shape[1]
            self._pairs.update(zip(labels.tolist(), scores.argmax(1).tolist(), strict=True))

    def findings(self) -> Iterator[Finding]:
        count, right = self._pairs.total(), self._hits(0)
        if count < _FEWEST_SAMPLES or right >= _FITTING * count or not self._trained:
            return
        own = f"The float model's own top-1 is {right / count:.0%}"
        offset = max((1, -1), key=self._hits)
        moved, renumbered = self._hits(offset), self._hits_if_renumbered()
        ceiling = proportion_interval(right, count)[1]
        if moved > ceiling * count and moved >= renumbered and self._beats_chance(moved):
            yield Finding(
                "labels-offset",
                f"{own}, and {moved / count:.0%} with the labels moved by one, so they count the classes "
                f"otherwise than the model does. Give --label-offset {offset}.",
            )
        elif not self._beats_chance(right) or renumbered > max(ceiling, _FITTING) * count:
            yield Finding(
                "labels-do-not-fit",
                f"{own}, so the labels say little about any backend. Check that they belong to this data "
                "and this order of classes (--classes), and check --mean, --std and --scale.",
            )

    def _hits(self, offset: int) -> int:
        return sum(count for (label, answer), count in self._pairs.items() if label + offset == answer)

    def _beats_chance(self, hits: int) -> bool:
        return proportion_interval(hits, self._pairs.total())[0] > 1 / self._classes

    def _hits_if_renumbered(self) -> int:
        """With each label taken for the answer that it meets most. A pair's first sample only proposes it."""
        labels, answers, repeats = set(), set(), 0
        for (label, answer), count in self._pairs.most_common():
            if label not in labels and answer not in answers:
                labels.add(label)
                answers.add(answer)
                repeats += count - 1
        return repeats
