"""Where an estimate goes beyond the timings that were fitted, and how far that widens its range."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npubench.findings import name_some
from npubench.models.graph import Array
from npubench.quant.cost.device import WIDENING, Device
from npubench.quant.cost.layers import Kernel
from npubench.quant.cost.operators import ALIKE

# An operator may go to the chip's slow general-purpose cores.
_UNMODELLED = 3.0
#: Operators count once they hold this share of the time.
NOTICEABLE = 0.05


class Doubt(NamedTuple):
    """The range's bottom is divided by `lower`, and its top multiplied by `higher`."""

    message: str
    lower: float = WIDENING
    higher: float = WIDENING


def doubts(
    device: Device, kernels: Sequence[Kernel], ms: Array, precisions: Sequence[str], batch: int
) -> Iterator[Doubt]:
    """`ms` and `precisions` are each kernel's."""
    known, operators = device.evidence, [kernel.work.op for kernel in kernels]
    yield from (Doubt(message, 1, 1) for message in known.caveats)

    def noticeable(chosen: list[bool]) -> bool:
        return bool(ms[chosen].sum() > NOTICEABLE * ms.sum())

    if unmodelled := sorted({kernel.work.op for kernel in kernels if not kernel.modelled}):
        yield Doubt(
            f"Only the launch and the memory traffic of {name_some(unmodelled)} are counted. Such operators "
            "may run on the chip's CPU, which is far slower.",
            1,
            _UNMODELLED,
        )
    if suspects := sorted(known.suspects.keys() & operators):
        factor = max(known.suspects[op] for op in suspects)
        yield Doubt(
            f"A model with {name_some(suspects)} took {factor:.1f} times its estimate on {device.name}, and "
            "this one may too.",
            1,
            max(factor * WIDENING / known.high, 1),
        )
    familiar = set(known.operators).union(*(kind for kind in ALIKE if not kind.isdisjoint(known.operators)))
    new = [bool(kernel.nodes) and kernel.modelled and kernel.work.op not in familiar for kernel in kernels]
    unlike = []
    if noticeable(new):
        names = sorted({op for op, is_new in zip(operators, new, strict=True) if is_new})
        unlike.append(f"they spend little time in {name_some(names)}")
    macs, (fewest, most) = sum(kernel.work.macs for kernel in kernels), known.macs
    if not fewest / 2 <= macs <= most * 2:
        unlike.append(f"they have {fewest / 1e9:.3g} to {most / 1e9:.3g} G MACs, and it {macs / 1e9:.3g} G")
    if unlike:
        yield Doubt(f"This model is unlike those fitted: {'; '.join(unlike)}.")
    if not known.batches[0] <= batch <= known.batches[1]:
        yield Doubt(f"No timing with a batch of {batch} was fitted. The estimate is for the whole batch.")
    if noticeable(other := [name != device.precision for name in precisions]):
        names = sorted({name for name, is_other in zip(precisions, other, strict=True) if is_other})
        yield Doubt(f"The time in {name_some(names)} is scaled from that in {device.precision}, not fitted.")
    pairs = zip(kernels, precisions, strict=True)
    if slow := [x.name for x, name in pairs if x.work.macs and name not in device.hardware.matrix_macs]:
        yield Doubt(
            f"The matrix unit of {device.chip} lacks the precision of {name_some(slow)}. The estimate is for "
            "the vector unit, but the compiler may use the CPU or refuse.",
            1,
            _UNMODELLED,
        )
