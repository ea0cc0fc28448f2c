"""Sampling what a linear layer reads and what it should give."""

from collections.abc import Sequence
from math import prod

import numpy as np

from npubench.models.graph import Array
from npubench.quant.targets.noe.kernels.filters import Window
from npubench.quant.targets.noe.step import Step
from npubench.quant.tuning.rounding import Evidence

_MOST_ROWS = 32768
_MOST_VALUES = 24_000_000
_ROWS_FOR_EACH_UNKNOWN = 400


class Sampler:
    """Picks some of a layer's output positions in each sample."""

    def __init__(self, step: Step, samples: int) -> None:
        self._step = step
        weight = step.layer.parameters[0]
        self._groups = step.layer.attributes.get("group", 1)
        width = weight[0].size
        rows = min(_MOST_ROWS, _MOST_VALUES // max(width * self._groups, len(weight)))
        rows = min(rows, max(_ROWS_FOR_EACH_UNKNOWN * width, 4096))
        self._positions = prod(step.shape) // len(weight)
        self._count = min(max(rows // samples, 1), self._positions)

    def rows(self, index: int, stored: Array, target: Array) -> tuple[Array, Array]:
        """The input's integers and the target in output steps, with positions along the last axis."""
        step = self._step
        chosen = np.sort(np.random.default_rng(index).choice(self._positions, self._count, replace=False))
        source = step.formats[0]
        if step.layer.op == "FullyConnected":
            taps, wanted = (x.reshape(self._positions, -1)[chosen].T for x in (stored, target))
            return taps.astype(np.float32) + source.zero, wanted * step.output.scale
        kernel = step.layer.parameters[0].shape[2:]
        window = Window.of(step.layer, kernel, stored.shape[2:], step.shape[2:])
        batch, *place = np.unravel_index(chosen, (step.shape[0], *step.shape[2:]))
        offsets = np.indices(kernel).reshape(len(kernel), -1, 1)
        places = np.stack(
            [
                place[axis] * window.strides[axis]
                - window.pads[axis]
                + offsets[axis] * window.dilations[axis]
                for axis in range(len(kernel))
            ]
        )
        inside = ((places >= 0) & (places < np.reshape(stored.shape[2:], (-1, 1, 1)))).all(axis=0)
        flat = np.ravel_multi_index((batch, *places), (len(stored), *stored.shape[2:]), mode="clip")
        taps = _by_channel(stored).take(flat, axis=1).astype(np.float32)
        taps += source.zero
        taps *= inside
        return taps.reshape(-1, self._count), _by_channel(target).take(chosen, axis=1) * step.output.scale

    def evidence(self, rows: Sequence[tuple[Array, Array]], weights: Array, bias: Array) -> Evidence:
        """`weights` and `bias` are in output steps."""
        inputs, targets = (
            np.concatenate(part, axis=1).reshape(self._groups, len(part[0]) // self._groups, -1)
            for part in zip(*rows, strict=True)
        )
        given = weights @ inputs + bias[..., None]
        low, high = self._step.output.centred_limits
        if self._step.layer.activation and self._step.layer.activation.op != "LeakyRelu":
            low = 0
        return Evidence(inputs, targets.clip(low, high) - given.clip(low, high))


def _by_channel(tensor: Array) -> Array:
    return tensor.swapaxes(0, 1).reshape(tensor.shape[1], -1)
