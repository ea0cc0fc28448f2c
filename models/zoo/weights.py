"""Where a built-in network's weights come from."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from math import prod, sqrt

import numpy as np

from npubench.models.graph import Array

_BATCH_NORM_EPSILON = np.float32(1e-5)


class Weights(ABC):
    """A source of weights, which layers ask by PyTorch's module path, such as `layer1.0.conv1`."""

    @abstractmethod
    def linear(self, path: str, shape: tuple[int, ...], norm: str | None, gain: float) -> tuple[Array, Array]:
        """Kernel and bias, with the BatchNorm at `norm` folded in. `gain` scales an untrained kernel."""


class SeededWeights(Weights):
    """He initialisation, which keeps the size of activations from one ReLU layer to the next."""

    def linear(self, path: str, shape: tuple[int, ...], norm: str | None, gain: float) -> tuple[Array, Array]:
        random = np.random.default_rng(zlib.crc32(path.encode()))
        kernel = random.standard_normal(shape, np.float32) * np.float32(gain * sqrt(2 / prod(shape[1:])))
        return kernel, random.standard_normal(shape[0], np.float32) * np.float32(0.05)


class StoredWeights(Weights):
    """A PyTorch state dict. A layer that has a bias there has no BatchNorm left to fold."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self._tensors = tensors

    def linear(self, path: str, shape: tuple[int, ...], norm: str | None, gain: float) -> tuple[Array, Array]:
        kernel = self._tensors[f"{path}.weight"]
        if kernel.shape != shape:
            raise ValueError(f"{path}.weight has shape {kernel.shape}, not {shape}")
        if f"{path}.bias" in self._tensors:
            return kernel, self._tensors[f"{path}.bias"]
        if norm is None:
            return kernel, np.zeros(shape[0], np.float32)
        gamma, beta, mean, variance = (
            self._tensors[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gamma / np.sqrt(variance + _BATCH_NORM_EPSILON)
        return kernel * scale.reshape(-1, 1, 1, 1), beta - mean * scale
