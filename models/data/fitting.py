"""Working out how a stored array divides into samples for an input."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npubench.errors import InputError
from npubench.models.data.arrays import AnyArray
from npubench.models.data.settings import Layout, Source
from npubench.models.graph import Array
from npubench.models.inputs import InputSpec, OpenShape, Shape, show_shape

IMAGE_CHANNELS = (1, 3, 4)
_AXES_TO: dict[Layout, Shape] = {"nchw": (0, 3, 1, 2), "nhwc": (0, 2, 3, 1)}


@dataclass(frozen=True)
class Fit:
    """How a stored array divides into samples.

    The array is `count` pieces of `stored` shape, which are transposed if they must reach `layout`.

    `left_out` more rows follow, too few to fill a batch.
    """

    count: int
    stored: Shape
    layout: Layout | None = None
    left_out: int = 0

    @property
    def shape(self) -> Shape:
        return tuple(self.stored[axis] for axis in _AXES_TO[self.layout]) if self.layout else self.stored

    def arrange(self, piece: Array) -> Array:
        piece = piece.reshape(self.stored)
        return piece.transpose(_AXES_TO[self.layout]) if self.layout else piece


def layout_of(shape: OpenShape, stated: Layout | None) -> Layout:
    """The layout of an input whose last three axes are channels and a plane."""
    first, last = shape[-3], shape[-1]
    channels_last = (last in IMAGE_CHANNELS and first not in IMAGE_CHANNELS) or (first, last) == (4, 3)
    return stated or ("nhwc" if channels_last else "nchw")


def fit_array(array: AnyArray, spec: InputSpec, source: Source, model_layout: Layout | None) -> Fit | None:
    """Divide an array into samples for an input, if it fits.

    Transposes only where that is the one way to fit, or where the source states its layout.
    """
    direct = _divide(array.shape, spec, source.sample_axis)
    if spec.shape is None or len(spec.shape) != 4:
        return direct
    layout = layout_of(spec.shape, model_layout)
    if source.layout == layout or (source.layout == "model" and direct):
        return direct
    other: Layout = "nhwc" if layout == "nchw" else "nchw"
    turned_spec = replace(spec, shape=tuple(spec.shape[axis] for axis in _AXES_TO[other]))
    turned = _divide(array.shape, turned_spec, source.sample_axis)
    turned = turned and replace(turned, layout=layout)
    if source.layout:
        return turned
    if turned is None:
        return direct
    if direct is None:
        return turned if turned.shape[1 if layout == "nchw" else 3] in IMAGE_CHANNELS else None
    if direct.stored[1] == direct.stored[3] == 3:
        raise InputError(
            f"{array} has shape {show_shape(array.shape)}, which fits the input {spec} both as NCHW and as "
            "NHWC. Say how it is stored: --data-layout nchw or --data-layout nhwc."
        )
    return direct


def _divide(stored: Shape, spec: InputSpec, sample_axis: bool) -> Fit | None:
    if spec.shape is None:
        return Fit(stored[0], (1, *stored[1:])) if stored and sample_axis else Fit(1, stored)
    rank = len(spec.shape)
    readings = []
    if len(stored) == rank + 1:
        readings.append(Fit(stored[0], stored[1:]))
    # A sequence twice as long is not two samples.
    leads_with_length = spec.batch_axis != 0 and any(spec.symbols[:1])
    if rank and len(stored) == rank and sample_axis and not leads_with_length:
        rows = spec.shape[0] or (1 if spec.batch_axis == 0 else stored[0])
        count, left_out = divmod(stored[0], rows)
        # The first axis of a lone image holds its channels.
        is_batch = spec.batch_axis == 0 and not (rank == 3 and rows in IMAGE_CHANNELS)
        if count and (is_batch or not left_out):
            readings.append(Fit(count, (rows, *stored[1:]), left_out=left_out))
    readings += [Fit(1, stored), Fit(1, (1, *stored))]
    if (shape := spec.default_shape) is not None:
        # Axes of size 1 are often left out, as in MNIST's Nx28x28.
        if _squeeze(stored) == _squeeze(shape):
            readings.append(Fit(1, shape))
        elif stored and _squeeze(stored[1:]) == _squeeze(shape):
            readings.append(Fit(stored[0], shape))
    return next(
        (fit for fit in readings if spec.accepts(fit.stored) and (sample_axis or fit.count == 1)), None
    )


def _squeeze(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def convert(values: Array, dtype: np.dtype[Any], where: str) -> Array:
    """`values` as a finite, C-contiguous array of `dtype`. Only a float's precision may be lost."""
    with np.errstate(over="ignore", invalid="ignore"):
        converted = np.asarray(values, dtype, order="C")
    if dtype.kind == "f":
        wrong = None if np.isfinite(converted).all() else ~np.isfinite(converted)
    else:
        wrong = None if np.array_equal(converted, values) else converted != values
    if wrong is None:
        return converted
    value = values[wrong][0]
    if not np.isfinite(value):
        kind = "NaN" if np.isnan(value) else "infinity"
        raise InputError(f"{where} holds {kind}, which no backend can be scored on. Repair or remove it.")
    raise InputError(f"{where} holds the {values.dtype} value {value}, which does not fit the type {dtype}.")
