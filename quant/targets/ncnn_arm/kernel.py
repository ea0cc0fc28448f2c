"""What the simulation of one layer is made from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from npubench.models.graph import Array
from npubench.quant.targets.ncnn.masks import NcnnFlags
from npubench.quant.targets.ncnn.param import NcnnLayer

#: ncnn fits its work to a core's L2 cache, which is this large on the Pi 5, the RK3588 and the Orion O6.
L2_BYTES = 512 * 1024

#: A layer at work on one item of a batch. Blobs are float32 arrays in ncnn's own shapes: (c, d, h, w).
Kernel = Callable[..., Array | Sequence[Array]]
Function = Callable[[Array], Array]


@dataclass(frozen=True)
class Setup:
    """A layer whose blobs are in fp16. `in_float32` is this host's own layer, with its result rounded."""

    layer: NcnnLayer
    weights: list[Array]
    flags: NcnnFlags
    threads: int
    in_float32: Callable[..., Array]


#: None says that the layer computes in float32 and only rounds its result.
ArmRule = Callable[[Setup], Kernel | None]
