"""What the simulation of one layer is made from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from npubench.models.graph import Array
from npubench.quant.targets.ncnn import masks
from npubench.quant.targets.ncnn.param import NcnnLayer

#: ncnn fits its work to a core's L2 cache, which is this large on the Pi 5, the RK3588 and the Orion O6.
L2_BYTES = 512 * 1024

#: A layer at work on one item of a batch. Blobs are float32 arrays in ncnn's own shapes: (c, d, h, w).
Kernel = Callable[..., Array | Sequence[Array]]
Function = Callable[[Array], Array]


@dataclass(frozen=True)
class ArmFlags:
    """The fields of `ncnn::Option` that change what an Arm CPU computes."""

    fp16_storage: bool = True
    fp16_arithmetic: bool = True
    bf16_storage: bool = False
    winograd: bool = True
    sgemm: bool = True

    def packing(self, channels: int) -> int:
        """How many channels ncnn interleaves, which decides the kernel that it takes."""
        return 8 if channels % 8 == 0 and self.fp16_arithmetic else 4 if channels % 4 == 0 else 1

    def masked(self, layer: NcnnLayer) -> Self:
        mask = masks.mask_of(layer)
        return replace(
            self,
            fp16_storage=self.fp16_storage and not mask & masks.NO_FP16_STORAGE,
            fp16_arithmetic=self.fp16_arithmetic and not mask & masks.NO_FP16_ARITHMETIC,
            bf16_storage=self.bf16_storage and not mask & masks.NO_BF16_STORAGE,
            winograd=self.winograd and not mask & masks.NO_WINOGRAD,
            sgemm=self.sgemm and not mask & masks.NO_SGEMM,
        )


@dataclass(frozen=True)
class Setup:
    """A layer whose blobs are in fp16. `in_float32` is this host's own layer, with its result rounded."""

    layer: NcnnLayer
    weights: list[Array]
    flags: ArmFlags
    threads: int
    in_float32: Callable[..., Array]


#: None says that the layer computes in float32 and only rounds its result.
ArmRule = Callable[[Setup], Kernel | None]
