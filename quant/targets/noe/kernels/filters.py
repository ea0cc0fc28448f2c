"""What describes an integer convolution."""

from dataclasses import dataclass, replace

import numpy as np

from npubench.models.graph import Array, Node
from npubench.quant.targets.noe.rescale import Rescale
from npubench.quant.targets.noe.values import Value


@dataclass(frozen=True)
class Window:
    """How a kernel moves over the spatial axes. `pads` lists all the starts, then all the ends."""

    strides: list[int]
    dilations: list[int]
    pads: list[int]
    group: int = 1

    @classmethod
    def of(
        cls, node: Node, kernel: tuple[int, ...], inside: tuple[int, ...], outside: tuple[int, ...]
    ) -> "Window":
        """The window of a node that takes spatial sizes `inside` to `outside`. The ends cover `ceil_mode`."""
        options, rank = node.attributes, len(kernel)
        strides, dilations = (np.array(options.get(key, [1] * rank)) for key in ("strides", "dilations"))
        needed = np.maximum(
            (np.array(outside) - 1) * strides + (np.array(kernel) - 1) * dilations + 1 - inside, 0
        )
        starts = {"SAME_UPPER": needed // 2, "SAME_LOWER": needed - needed // 2}.get(
            options.get("auto_pad", ""), np.array(options.get("pads", [0] * rank)[:rank])
        )
        pads = np.append(starts, np.maximum(needed - starts, 0))
        return cls(strides.tolist(), dilations.tolist(), pads.tolist(), options.get("group", 1))

    @classmethod
    def plain(cls, rank: int, group: int = 1) -> "Window":
        return cls([1] * rank, [1] * rank, [0] * 2 * rank, group)


@dataclass(frozen=True)
class Filter:
    """Whole-number weights and biases, and the rescale of each output channel."""

    weight: Array
    bias: Array
    rescale: Rescale
    window: Window

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.window.group == len(self.weight) and self.weight.shape[1] == 1

    @property
    def is_pointwise(self) -> bool:
        return self.weight[0, 0].size == 1 and self.window == Window.plain(self.weight.ndim - 2)

    def only(self, channels: Array) -> "Filter":
        rescale = Rescale(self.rescale.multiplier[channels], self.rescale.shift[channels])
        window = replace(self.window, group=len(channels)) if self.is_depthwise else self.window
        return Filter(self.weight[channels], self.bias[channels], rescale, window)


def accumulator_limits(x: Value, weight: Array, bias: Array) -> tuple[Array, Array]:
    """Each channel's smallest and largest accumulator, over all possible inputs."""
    rows = weight.reshape(len(weight), -1)
    positive = np.maximum(rows, 0).sum(axis=1, dtype=np.int64)
    negative = rows.sum(axis=1, dtype=np.int64) - positive
    low, high = x.format.centred_limits
    low, high = min(low, 0), max(high, 0)
    return positive * low + negative * high + bias, positive * high + negative * low + bias
