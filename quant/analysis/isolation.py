"""Each layer alone on the chip, in a model that is otherwise float.

A layer is given the float model's input as the chip stores it, and is compared with the float layer on that
same input. So the rounding of a tensor is charged once, to the layer that writes it, and never to a reader.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from npubench.models.graph import Array, Tensors
from npubench.quant.analysis.groups import Group
from npubench.quant.analysis.losses import Loss, LossMeter
from npubench.quant.analysis.meters import Baseline
from npubench.quant.analysis.stepper import Stepper
from npubench.quant.analysis.target import Run, Target
from npubench.quant.calibration import map_in_order
from npubench.quant.metrics import Distance


@dataclass(frozen=True)
class Probe:
    """A sample with the float model's state. `decoded` has the inputs that the backend preprocessed
    itself."""

    feeds: Tensors
    decoded: Tensors = field(default_factory=dict)


class Isolation:
    """Sites go by their index in `target.sites`. `layers` are those that have a float output."""

    def __init__(self, target: Target, states: Iterable[str], threads: int) -> None:
        self._target, self._states, self._threads = target, set(states), threads
        self.layers = [index for index, site in enumerate(target.sites) if site.tensor]
        self._stepper = Stepper(target.graph, target.sites)
        self._lowered: dict[int, Run] = {}

    def floats(self, probe: Probe) -> Tensors:
        return self._stepper.run(probe.feeds)

    def own_errors(self, probe: Probe, clean: Tensors) -> dict[int, Distance]:
        def measure(index: int) -> Distance:
            tensor = self._target.sites[index].tensor
            return Baseline(clean[tensor]).distance(self._alone(index, probe, clean)[tensor])

        return dict(zip(self.layers, map_in_order(measure, self.layers, self._threads), strict=True))

    def losses(
        self,
        groups: Sequence[Group],
        probes: Sequence[Probe],
        storage_only: bool = False,
        on_run: Callable[[], None] = lambda: None,
    ) -> dict[Group, Loss]:
        """With `storage_only`, the layers compute in float and only their outputs are rounded."""
        meters = {group: LossMeter(self._target.graph, self._states) for group in groups}

        def measure(probe: Probe, clean: Tensors, group: Group) -> None:
            edits = {
                index: self._stored if storage_only else partial(self._add_error, index, probe, clean)
                for index in group
            }
            meters[group].add(clean, self._stepper.rerun(clean, edits))

        for probe in probes:
            clean = self._stepper.run(probe.feeds)
            for _ in map_in_order(partial(measure, probe, clean), groups, self._threads):
                on_run()
        return {group: meter.loss() for group, meter in meters.items()}

    def _stored(self, tensors: Tensors) -> Tensors:
        storages = {name: self._target.storage(name) for name in tensors}
        return {name: kept.store(x) if (kept := storages[name]) else x for name, x in tensors.items()}

    def _alone(self, index: int, probe: Probe, clean: Tensors) -> Tensors:
        """The layer's float outputs with its own error, and no other."""
        site = self._target.sites[index]
        given = self._stored({name: clean[name] for name in site.inputs})
        if not site.nodes:
            return {site.tensor: probe.decoded.get(site.tensor, given[site.tensor])}
        if index not in self._lowered:
            self._lowered[index] = self._target.lowered(site)
        on_chip, in_float = self._lowered[index](given), self._stepper.layer(index, given)
        return {name: _moved(clean[name], in_float[name], on_chip[name]) for name in site.outputs}

    def _add_error(self, index: int, probe: Probe, clean: Tensors, results: Tensors) -> Tensors:
        alone = self._alone(index, probe, clean)
        return {
            name: alone[name] if values is clean[name] else _moved(values, clean[name], alone[name])
            for name, values in results.items()
        }


@np.errstate(all="ignore")
def _moved(values: Array, start: Array, end: Array) -> Array:
    """`values` plus the error that took `start` to `end`."""
    if values.dtype.kind != "f":
        return values
    # In this order, a saturated `end` is not lost beside huge values.
    moved = np.asarray(end + (values - start))
    if not np.isfinite(moved).all():
        # What was not finite before the error was added says nothing about it.
        moved = np.where(np.isfinite(start) & np.isfinite(values), moved, values)
    # What is never negative must stay so, or a square root after it would give NaN.
    if values.min(initial=0) >= 0 and end.min(initial=0) >= 0:
        np.maximum(moved, 0, out=moved)
    return moved
