"""Task metrics over a run."""

from collections import defaultdict
from math import isfinite

from npubench.bench.workload.prepared import Task
from npubench.models.graph import Array, Tensors
from npubench.quant.metrics.intervals import RunningMean, SequenceMean
from npubench.quant.metrics.tasks import (
    PROPORTIONS,
    Scores,
    classification_scores,
    matte_scores,
    picture_scores,
)
from npubench.reports.result import Estimate, TaskMetric


def score_task(task: Task, outputs: Tensors, truth: Array) -> Scores:
    answer = outputs[task.output]
    if task.kind == "classification":
        return classification_scores(answer, truth)
    if task.kind == "picture":
        return picture_scores(answer, truth, task.value_range)
    return matte_scores(answer, truth)


class TaskScores:
    """A backend's scores, and the reference's on the same samples where there are labels."""

    def __init__(self, sequence: bool) -> None:
        kind = SequenceMean if sequence else RunningMean
        self._own: defaultdict[str, RunningMean] = defaultdict(kind)
        self._reference: defaultdict[str, RunningMean] = defaultdict(kind)

    def add(self, own: Scores, reference: Scores) -> None:
        for means, scores in ((self._own, own), (self._reference, reference)):
            for name, values in scores.items():
                for value in values:
                    means[name].add(value)

    def metrics(self) -> list[TaskMetric]:
        return [
            TaskMetric(
                name=name,
                against="labels" if self._reference else "reference",
                reference=_estimate(name, self._reference[name]) if name in self._reference else None,
                **_estimate(name, mean).model_dump(),
            )
            for name, mean in self._own.items()
        ]


def _estimate(name: str, mean: RunningMean) -> Estimate:
    if not isfinite(mean.mean):
        return Estimate(value=None, interval=None)
    if name in PROPORTIONS:
        return Estimate(value=mean.mean, interval=mean.share_interval())
    interval = mean.interval()
    if interval and name != "psnr":
        interval = max(interval[0], min(0.0, mean.mean)), min(interval[1], max(1.0, mean.mean))
    return Estimate(value=mean.mean, interval=interval)
