"""What the outputs lose, as one metric that a high cosine cannot hide."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import inf, isnan

import numpy as np

from npubench.models.graph import Array, Graph
from npubench.quant.metrics.outputs import Channels, Distance, channel_axis, distance, is_score_vector

# More than a box and its scores would have.
_MANY_CLASSES = 16


@dataclass(frozen=True)
class Loss:
    """What the output that suffers most loses.

    `ratio` is the error's energy over the signal's, and infinite where the output is not finite. It is that
    of `channel`, if one that carries something is mostly error.
    """

    ratio: float = 0.0
    output: str = ""
    channel: int | None = None


def noise_ratio(sqnr_db: float | None) -> float:
    """An SQNR as the error's energy over the signal's. It is infinite for NaN and None."""
    if sqnr_db is None or isnan(sqnr_db):
        return inf
    return 0.0 if sqnr_db >= 200 else float(10 ** (-sqnr_db / 10))


def repeated(found: Distance, times: int) -> Distance:
    """A distance as if it had been measured on `times` as many samples."""
    return Distance(found.samples * times, found.cosines * times, found.noise * times, found.signal * times)


class LossMeter:
    """Sums the outputs' error over the probes.

    A state counts only where nothing else changes, since it matters by what it does to other outputs.
    """

    def __init__(self, graph: Graph, states: Collection[str]) -> None:
        self._states = states
        self._totals = dict.fromkeys(graph.outputs, Distance())
        self._channels = {}
        for spec in (graph.specs[name] for name in graph.outputs if name in graph.specs):
            axis = channel_axis(spec.shape)
            class_scores = is_score_vector(spec.shape) and spec.size > _MANY_CLASSES
            if axis is not None and spec.is_float and not class_scores and spec.name not in states:
                self._channels[spec.name] = Channels(spec.shape, axis)

    @np.errstate(all="ignore")
    def add(self, clean: Mapping[str, Array], changed: Mapping[str, Array], weight: int) -> None:
        """Add the outputs that have `changed`, for a probe that stands for `weight` samples."""
        for name, candidate in changed.items():
            reference = clean[name]
            # Where a shape follows the data, another shape is another answer altogether.
            candidate = candidate if candidate.shape == reference.shape else 0 * reference
            self._totals[name] += repeated(distance(reference, candidate, self._channels.get(name)), weight)

    def loss(self) -> Loss:
        """The worst output's loss so far."""
        losses = [self._loss(name) for name, total in self._totals.items() if total.samples]
        shown = [loss for loss in losses if loss.output not in self._states]
        return max(
            shown or losses, key=lambda loss: loss.ratio, default=Loss(output=next(iter(self._totals)))
        )

    def _loss(self, name: str) -> Loss:
        losses = [Loss(noise_ratio(self._totals[name].sqnr_db), name)]
        if (channels := self._channels.get(name)) and channels.count > 1 and losses[0].ratio < inf:
            losses += [Loss(noise_ratio(channels.sqnr_db(index)), name, index) for index in channels.weak()]
        return max(losses, key=lambda loss: loss.ratio)
