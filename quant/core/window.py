"""The sliding window of a convolution or a pooling."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from npubench.models.graph import Array, Node


@dataclass(frozen=True)
class SlidingWindow:
    """How a kernel moves over the spatial axes. `pads` lists all the starts, then all the ends."""

    strides: list[int]
    dilations: list[int]
    pads: list[int]
    group: int = 1

    @classmethod
    def of(
        cls, node: Node, kernel: tuple[int, ...], inside: tuple[int, ...], outside: tuple[int, ...]
    ) -> "SlidingWindow":
        """The window of a node that takes spatial sizes `inside` to `outside`. The ends cover `ceil_mode`."""
        options, rank = node.attributes, len(kernel)
        strides, dilations = (list(options.get(key, [1] * rank)) for key in ("strides", "dilations"))
        needed = [
            max((outside[axis] - 1) * strides[axis] + (taps - 1) * dilations[axis] + 1 - inside[axis], 0)
            for axis, taps in enumerate(kernel)
        ]
        starts = list(options.get("pads", [0] * rank)[:rank])
        if (same := options.get("auto_pad", "")).startswith("SAME"):
            starts = [(total + (same == "SAME_LOWER")) // 2 for total in needed]
        ends = [max(total - start, 0) for total, start in zip(needed, starts, strict=True)]
        return cls(strides, dilations, starts + ends, options.get("group", 1))

    @classmethod
    def plain(cls, rank: int, group: int = 1) -> "SlidingWindow":
        """The window with no stride, dilation or padding."""
        return cls([1] * rank, [1] * rank, [0] * 2 * rank, group)

    def places(self, kernel: Sequence[int], inside: Sequence[int], outputs: ArrayLike) -> tuple[Array, Array]:
        """Where the taps of some outputs fall, as (axes, taps, outputs), and whether that is inside."""
        strides, dilations, starts, sizes = (
            np.reshape(each[: len(kernel)], (-1, 1, 1))
            for each in (self.strides, self.dilations, self.pads, inside)
        )
        taps = np.indices(kernel).reshape(len(kernel), -1, 1)
        places = np.asarray(outputs)[:, None] * strides - starts + taps * dilations
        return places, np.asarray(((places >= 0) & (places < sizes)).all(axis=0))
