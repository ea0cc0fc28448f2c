"""Sampling what a linear layer reads and what it should give."""

from math import prod

import numpy as np

from npubench.models.graph import Array
from npubench.quant.core.plan import LayerPlan
from npubench.quant.core.window import Window
from npubench.quant.metrics.outputs import as_channels
from npubench.quant.tuning.gptq import LayerData

_MOST_ROWS = 32768
_MOST_VALUES = 24_000_000
_ROWS_FOR_EACH_UNKNOWN = 400


class LayerSampler:
    """A layer's inputs and targets, at some of its output positions in each sample."""

    def __init__(self, step: LayerPlan, samples: int) -> None:
        self._step = step
        weight = step.layer.parameters[0]
        self._groups = step.layer.attributes.get("group", 1)
        width = weight[0].size
        rows = min(_MOST_ROWS, _MOST_VALUES // max(width * self._groups, len(weight)))
        rows = min(rows, max(_ROWS_FOR_EACH_UNKNOWN * width, 4096))
        self._positions = prod(step.shape) // len(weight)
        self._count = count = min(max(rows // samples, 1), self._positions)
        self._window = _window(step)
        self._chosen = [self._choose(index) for index in range(samples)]
        self._inputs = np.empty((width * self._groups, samples, count), np.float32)
        self._targets = np.empty((len(weight), samples, count), np.float32)

    def add_target(self, index: int, target: Array) -> None:
        """Add the float layer's output for one sample, before its activation."""
        self._targets[:, index] = self._picked(target, index) * self._step.output.reciprocal

    def add_input(self, index: int, stored: Array) -> None:
        """Add the integers that the layer reads in one sample."""
        step, window, zero = self._step, self._window, self._step.formats[0].zero
        kernel = step.layer.parameters[0].shape[2:]
        if window is None:
            np.add(self._picked(stored, index), zero, out=self._inputs[:, index], dtype=np.float32)
            return
        batch, *place = np.unravel_index(self._chosen[index], (step.shape[0], *step.shape[2:]))
        places, inside = window.places(kernel, stored.shape[2:], place)
        flat = np.ravel_multi_index((batch, *places), (len(stored), *stored.shape[2:]), mode="clip")
        taps = np.add(as_channels(stored, 1).take(flat, axis=1), zero, dtype=np.float32)
        taps *= inside
        self._inputs[:, index] = taps.reshape(-1, self._count)

    def data(self, weights: Array, bias: Array) -> LayerData:
        """What GPTQ needs, once every sample is in. `weights` and `bias` are in output steps."""
        inputs, targets = (
            part.reshape(self._groups, len(part) // self._groups, -1)
            for part in (self._inputs, self._targets)
        )
        given = weights @ inputs
        given += bias[..., None]
        low, high = self._step.output.centred_limits
        if self._step.layer.activation and self._step.layer.activation.op != "LeakyRelu":
            low = 0
        targets.clip(low, high, out=targets)
        targets -= given.clip(low, high, out=given)
        return LayerData(inputs, targets)

    def _choose(self, index: int) -> Array:
        if self._count == self._positions:
            return np.arange(self._count)
        return np.sort(np.random.default_rng(index).choice(self._positions, self._count, replace=False))

    def _picked(self, tensor: Array, index: int) -> Array:
        """A row for each channel, of its values at the sample's positions."""
        if self._step.layer.op == "FullyConnected":
            return tensor.reshape(self._positions, -1).take(self._chosen[index], axis=0).T
        return as_channels(tensor, 1).take(self._chosen[index], axis=1)


def _window(step: LayerPlan) -> Window | None:
    """None where each output position reads just the same position of the input."""
    if step.layer.op == "FullyConnected":
        return None
    kernel, inside = step.layer.parameters[0].shape[2:], step.graph.specs[step.layer.inputs[0]].shape[2:]
    window = Window.of(step.layer, kernel, inside, step.shape[2:])
    return None if prod(kernel) == 1 and window == Window.plain(len(kernel), window.group) else window
