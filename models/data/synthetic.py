"""Made-up samples, for a model that comes without data."""

from collections.abc import Iterator, Sequence

import numpy as np

from npubench.models.data.dataset import Dataset, Sample, digest_of
from npubench.models.graph import Array, TensorSpec

_SAMPLES = 8


class RandomDataset(Dataset):
    """Seeded random inputs.

    Floats are uniform in 0..1. Integers are 0 or 1, which is valid as an index, a token or a mask.
    """

    origin = "random values"
    synthetic = True

    def __init__(self, specs: Sequence[TensorSpec], seed: int = 0) -> None:
        self._specs = list(specs)
        self._seed = seed

    def __len__(self) -> int:
        return _SAMPLES

    def __iter__(self) -> Iterator[Sample]:
        generator = np.random.default_rng(self._seed)
        for _ in range(_SAMPLES):
            yield Sample({spec.name: _draw(generator, spec) for spec in self._specs})

    def digest(self) -> str:
        return digest_of(self._specs, self._seed, _SAMPLES)


def _draw(generator: np.random.Generator, spec: TensorSpec) -> Array:
    if spec.is_float:
        return np.asarray(generator.random(spec.shape, np.float32), spec.dtype)
    is_image = spec.dtype == np.uint8 and len(spec.shape) >= 3
    return np.asarray(generator.integers(0, 256 if is_image else 2, spec.shape), spec.dtype)
