"""Where an estimate goes beyond the timings that were fitted, and how far that widens its range."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npubench.findings import name_some
from npubench.models.graph import Array
from npubench.quant.cost.device import WIDENING, Device, DeviceFile
from npubench.quant.cost.layers import ALIKE, Kernel

#: An operator may go to the chip's slow general-purpose cores.
UNMODELLED = 3.0
#: Operators count once they hold this share of the time.
NOTICEABLE = 0.05


class Doubt(NamedTuple):
    """A caveat that widens an estimate's range.

    The range's bottom is divided by `lower`, and its top multiplied by `higher`.
    """

    message: str
    lower: float = WIDENING
    higher: float = WIDENING


def may_be_far_slower(message: str) -> Doubt:
    """The caveat of work that is not modelled."""
    return Doubt(message, 1, UNMODELLED)


def doubts(
    device: Device, kernels: Sequence[Kernel], ms: Array, precisions: Sequence[str], batch: int
) -> Iterator[Doubt]:
    """The caveats of an NPU's estimate. `ms` and `precisions` are each kernel's."""
    yield from (Doubt(message, 1, 1) for message in device.evidence.caveats)
    if unmodelled := sorted({kernel.work.op for kernel in kernels if not kernel.modelled}):
        yield may_be_far_slower(
            f"Only the launch and the memory traffic of {name_some(unmodelled)} are counted. Such operators "
            "may run on the chip's CPU, which is far slower."
        )
    if unsized := [kernel.name for kernel in kernels if not kernel.sized]:
        yield may_be_far_slower(
            f"The sizes in {name_some(unsized)} depend on the data, so that work is left out."
        )
    operators = [kernel.work.op if kernel.nodes and kernel.modelled else "" for kernel in kernels]
    macs = sum(kernel.work.macs for kernel in kernels)
    yield from unlike_the_fitted(device, operators, ms, macs, batch, ALIKE)
    yield from unfitted_precisions(precisions, ms, [device.precision])
    pairs = zip(kernels, precisions, strict=True)
    if slow := [x.name for x, name in pairs if x.work.macs and name not in device.hardware.matrix_macs]:
        yield may_be_far_slower(
            f"The matrix unit of {device.chip} lacks the precision of {name_some(slow)}. The estimate is for "
            "the vector unit, but the compiler may use the CPU or refuse."
        )


def unlike_the_fitted(
    device: DeviceFile,
    operators: Sequence[str],
    ms: Array,
    macs: int,
    batch: int,
    alike: Sequence[frozenset[str]],
) -> Iterator[Doubt]:
    """The caveats of a model that is unlike those that the device was fitted to.

    `operators` has each layer's, or "" to pass it over. One member of a set in `alike` speaks for all.
    """
    known = device.evidence
    if suspects := sorted(known.suspects.keys() & operators):
        factor = max(known.suspects[op] for op in suspects)
        yield Doubt(
            f"A model with {name_some(suspects)} took {factor:.1f} times its estimate on {device.name}, and "
            "this one may too.",
            1,
            max(factor * WIDENING / known.high, 1),
        )
    familiar = {"", *known.operators}.union(*(kind for kind in alike if not kind.isdisjoint(known.operators)))
    unlike = []
    if names := _noticeable(operators, ms, familiar):
        unlike.append(f"they spend little time in {name_some(names)}")
    fewest, most = known.macs
    if not fewest / 2 <= macs <= most * 2:
        unlike.append(f"they have {fewest / 1e9:.3g} to {most / 1e9:.3g} G MACs, and it {macs / 1e9:.3g} G")
    if unlike:
        yield Doubt(f"This model is unlike those fitted: {'; '.join(unlike)}.")
    if not known.batches[0] <= batch <= known.batches[1]:
        yield Doubt(f"No timing with a batch of {batch} was fitted. The estimate is for the whole batch.")


def unfitted_precisions(precisions: Sequence[str], ms: Array, fitted: Sequence[str]) -> Iterator[Doubt]:
    """The caveat of time spent in other precisions. The first of `fitted` is the device's own."""
    if names := _noticeable(precisions, ms, set(fitted)):
        yield Doubt(f"The time in {name_some(names)} is scaled from that in {fitted[0]}, not fitted.")


def _noticeable(labels: Sequence[str], ms: Array, usual: set[str]) -> list[str]:
    """The other labels, if together their layers hold a noticeable share of the time."""
    other = [label not in usual for label in labels]
    return sorted(set(labels) - usual) if ms[other].sum() > NOTICEABLE * ms.sum() else []
