"""The settings of the ncnn backends."""

from pathlib import Path

from pydantic import NonNegativeInt

from npubench.backends.base import Options

HALF_PRECISION_FLAGS = ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_packed", "bf16_storage")


class NcnnOptions(Options):
    """Everything is float32 unless asked otherwise. ncnn's and pnnx's own defaults turn the fp16 flags on."""

    fp16_weights: bool = False
    fp16_packed: bool = False
    fp16_storage: bool = False
    fp16_arithmetic: bool = False
    bf16_packed: bool = False
    bf16_storage: bool = False
    winograd: bool = True
    #: The user's own conversion, with its .bin beside it.
    param: Path | None = None

    def files(self) -> list[Path]:
        return [self.param, self.param.with_suffix(".bin")] if self.param else []

    def net_flags(self) -> dict[str, bool]:
        """Each is `use_NAME` in `ncnn::Option`."""
        flags = self.model_dump(include=set(HALF_PRECISION_FLAGS))
        return flags | {"winograd_convolution": self.winograd}


class NcnnGpuOptions(NcnnOptions):
    #: The Vulkan device's index. ncnn prefers a discrete GPU, then an integrated one.
    device: NonNegativeInt | None = None
