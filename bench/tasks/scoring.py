"""One backend's task metrics over a run."""

from typing import Any, NamedTuple

from npubench.bench.tasks.base import Labels, Task
from npubench.findings import Finding
from npubench.models.graph import Tensors
from npubench.quant.judge import FloatAnswer
from npubench.quant.verdicts import Ruling
from npubench.reports.result import TaskMetric


class _Decoded(NamedTuple):
    """The truth for one sample, and the float model's score where that is a label."""

    truth: Any
    score: Any = None


class TaskScores:
    """A backend's metric against the labels, beside the float model's; or else against the float model.

    With `verdict_only`, a task that has no say in the verdict scores nothing.
    """

    def __init__(self, task: Task[Any], labels: Labels | None, verdict_only: bool = False) -> None:
        self._task, self._labels = task, labels
        self.outputs, self.score_rows = task.outputs, task.score_rows
        self._is_idle = verdict_only and type(task).ruling is Task.ruling
        self._own, self._reference = task.metric(), None if labels is None else task.metric()
        self._has_scores = False

    def add(self, answer: FloatAnswer, outputs: Tensors) -> None:
        """Score one sample. `outputs` may be the answer's own, for the float model's row."""
        task, is_float = self._task, outputs is answer.outputs
        if self._is_idle or (is_float and self._labels is None):
            return
        truth, float_score = answer.decoded = answer.decoded or self._decode(answer)
        if truth is None:
            return
        self._own.update(float_score if is_float else task.score(task.decode(outputs, answer.sample), truth))
        if self._reference is not None:
            self._reference.update(float_score)
        self._has_scores = True

    def _decode(self, answer: FloatAnswer) -> _Decoded:
        prediction = self._task.decode(answer.outputs, answer.sample)
        if self._labels is None:
            return _Decoded(self._task.as_label(prediction))
        label = self._labels[answer.sample.index]
        return _Decoded(label, self._task.score(prediction, label))

    def metrics(self) -> list[TaskMetric]:
        """The records of the metrics so far."""
        if not self._has_scores:
            return []
        specs = {spec.name: spec for spec in self._task.metrics}
        reference = {} if self._reference is None else self._reference.compute()
        return [
            TaskMetric(
                **dict(specs[name]),
                **dict(estimate),
                against="reference" if self._reference is None else "labels",
                reference=reference.get(name),
            )
            for name, estimate in self._own.compute().items()
        ]

    def findings(self) -> list[Finding]:
        """The task's remarks, which leave the verdict alone."""
        return list(self._task.findings(self._own, self._reference)) if self._has_scores else []

    def ruling(self) -> Ruling | None:
        """The task's verdict on its outputs, if it gives one."""
        return self._task.ruling(self._own, self._reference) if self._has_scores else None

    def vouched_outputs(self) -> list[str]:
        """The outputs that are scored against labels which the float model fits."""
        is_labelled = self._has_scores and self._reference is not None
        return self.outputs if is_labelled and self._task.trusts_labels(self._reference) else []
