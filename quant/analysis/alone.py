"""One layer alone on the chip, in a model that is otherwise float.

A layer is given the float model's input as the chip stores it, and is compared with the float layer on that
same input. So the rounding of a tensor is charged once, to the layer that writes it, and never to a reader.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from npubench.models.executor import Executor
from npubench.models.graph import Array, Tensors
from npubench.quant.analysis.sites import Site
from npubench.quant.analysis.target import Run, Target


@dataclass(frozen=True)
class Probe:
    """A sample with the float model's state. `decoded` has the inputs that the backend preprocessed
    itself."""

    feeds: Tensors
    decoded: Tensors = field(default_factory=dict)
    #: Chosen for its error, and so no guide to the other samples.
    is_worst: bool = False


def weights(probes: Sequence[Probe], samples: int) -> list[int]:
    """The number of samples that each probe stands for."""
    worst = sum(probe.is_worst for probe in probes)
    typical = max(1, round((samples - worst) / max(1, len(probes) - worst)))
    return [1 if probe.is_worst else typical for probe in probes]


class LoneLayer:
    """Each run takes one thread, and several may go at once."""

    def __init__(self, target: Target, site: Site) -> None:
        self.site = site
        self._float = Executor(site.graph(target.graph), threads=1, pooled=False) if site.nodes else None
        storages = {name: target.storage(name) for name in (*site.inputs, *site.outputs)}
        self._storages = {name: storage for name, storage in storages.items() if storage}

    def in_float(self, tensors: Mapping[str, Array]) -> Tensors:
        feeds = {name: tensors[name] for name in self.site.inputs}
        return self._float.run(feeds) if self._float else feeds

    def with_own_error(self, lowered: Run | None, clean: Tensors, probe: Probe) -> Tensors:
        """`clean` holds the float model's values of the layer's inputs and outputs. An input has no
        `lowered`."""
        given = self.stored({name: clean[name] for name in self.site.inputs})
        if lowered is None:
            return {name: probe.decoded.get(name, values) for name, values in given.items()}
        on_chip, in_float = lowered(given), self.in_float(given)
        return {name: moved(clean[name], in_float[name], on_chip[name]) for name in self.site.outputs}

    def stored(self, tensors: Tensors) -> Tensors:
        return tensors | {
            name: kept.store(tensors[name]) for name, kept in self._storages.items() if name in tensors
        }

    def clipped(self, tensors: Tensors) -> Tensors:
        return tensors | {
            name: tensors[name].clip(kept.low, kept.high)
            for name, kept in self._storages.items()
            if name in tensors
        }


@np.errstate(all="ignore")
def moved(values: Array, start: Array, end: Array) -> Array:
    """`values` plus the error that took `start` to `end`."""
    if values.dtype.kind != "f":
        return values
    # In this order, a saturated `end` is not lost beside huge values.
    result = np.asarray(end + (values - start))
    if not np.isfinite(result).all():
        # What was not finite before the error was added says nothing about it.
        result = np.where(np.isfinite(start) & np.isfinite(values), result, values)
    # What is never negative must stay so, or a square root after it would give NaN.
    if values.min(initial=0) >= 0 and end.min(initial=0) >= 0:
        np.maximum(result, 0, out=result)
    return result
