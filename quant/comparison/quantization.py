"""The format of a buffer of integers on a board."""

from dataclasses import dataclass

import numpy as np

from npubench.models.graph import Array


@dataclass(frozen=True)
class Quantization:
    """Its format, as `--quantization` spells it: real = (q + zero) / scale. `dtype` is numpy's name."""

    scale: float
    zero: int
    dtype: str

    def decode(self, stored: Array) -> Array:
        """The real values that the integers stand for."""
        values: Array = np.add(stored, self.zero, dtype=np.float32) * (np.float32(1) / np.float32(self.scale))
        return values
