"""Where a built-in network's weights come from."""

import os
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from math import prod, sqrt
from pathlib import Path

import numpy as np

from npubench.errors import InputError
from npubench.files import digest_file
from npubench.models.graph import Array
from npubench.storage import cannot_write, is_refused_write

_BATCH_NORM_EPSILON = np.float32(1e-5)

_FILE = "model.safetensors"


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


def download_weights(repository: str) -> StoredWeights:
    """Fetch a classifier's trained weights from Hugging Face."""
    # huggingface_hub reads this when it is imported.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import constants, hf_hub_download
    from safetensors.numpy import load_file

    try:
        path = Path(hf_hub_download(repository, _FILE))
        # The hub's cache names a large file by its SHA-256, but never reads it again to check.
        blob = path.resolve().name
        if re.fullmatch("[0-9a-f]{64}", blob) and digest_file(path) != blob:
            path = Path(hf_hub_download(repository, _FILE, force_download=True))
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and is_refused_write(error):
            raise cannot_write(
                Path(constants.HF_HUB_CACHE), error, "Set HF_HOME to another folder."
            ) from error
        raise InputError(
            f"Cannot download {repository} from Hugging Face ({type(error).__name__}). "
            "Run once with a network and without HF_HUB_OFFLINE, or point HF_HOME at a cache that has them."
        ) from error
    return StoredWeights(load_file(path))
