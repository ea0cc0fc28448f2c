"""The one path from an image to an input, for files, video frames and uint8 arrays alike."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from npubench.errors import InputError
from npubench.models import limits
from npubench.models.data.fitting import IMAGE_CHANNELS, layout_of
from npubench.models.data.geometry import Feed, ResizeGeometry, resize_geometry
from npubench.models.data.settings import Preprocess
from npubench.models.executor import default_threads
from npubench.models.graph import Array
from npubench.models.inputs import InputSpec

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
_MOST_READERS = 8


def read_image(path: Path | BinaryIO) -> Image.Image:
    """Read an image, upright. 16-bit grey comes as floats in 0..255."""
    too_large = InputError(f"{path} is over the limit of {limits.IMAGE_PIXELS:,} pixels for an image.")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_FORMATS) as image,
        ):
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise too_large
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"Cannot read the image {path} ({error}). Repair or remove it.") from error
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return Image.fromarray(np.asarray(image, np.float32) / np.float32(257))
    if image.mode in ("I", "F"):
        raise InputError(
            f"{path} has 32-bit pixels, whose range is unknown. Save the input values as an npy."
        )
    return image


def read_together(read: Callable[[int], Feed], count: int) -> Iterator[Feed]:
    """Read a few samples at once. None is read while the caller works, since that may be timed."""
    # Many callers want just the first.
    yield read(0)
    threads = min(default_threads(), _MOST_READERS)
    with ThreadPoolExecutor(threads) as pool:
        for start in range(1, count, threads):
            # Threads restore each other's warning filters, so this puts the right ones back.
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                reads = [pool.submit(read, index) for index in range(start, min(start + threads, count))]
                wait(reads)
            yield from map(Future.result, reads)


def from_pixels(pixels: Array) -> Image.Image:
    """An image from an HxWxC array of uint8."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


class Preprocessor:
    """Makes one input's values from images. The first image's size fixes a dynamic height or width."""

    def __init__(self, spec: InputSpec, settings: Preprocess, first_size: tuple[int, int]) -> None:
        declared = (1, 3, None, None) if spec.shape is None else spec.shape
        if len(declared) not in (3, 4):
            raise InputError(f"The input {spec} does not take images. Give its values as an npy or npz.")
        self._settings = settings
        self._dtype = spec.dtype
        self._layout = layout_of(declared, settings.layout)
        plane = declared[-3:]
        channels, height, width = plane if self._layout == "nchw" else (plane[2], *plane[:2])
        # In Nx28x28 the open axis is the batch, and the images are grey.
        is_grey = len(declared) == 3 and declared[0] is None and None not in declared[1:]
        self._channels = channels or (1 if is_grey else 3)
        if self._channels not in IMAGE_CHANNELS:
            raise InputError(f"The input {spec} does not take images, which have 1, 3 or 4 channels.")
        for key, values in (("mean", settings.mean), ("std", settings.std)):
            if len(values) not in (1, self._channels):
                raise InputError(
                    f"--{key} has {len(values)} values, but {spec} has {self._channels} channels."
                )
        zoom = height / first_size[1] if height else width / first_size[0] if width else 1
        #: Width and height.
        self.size = (
            width or max(1, round(first_size[0] * zoom)),
            height or max(1, round(first_size[1] * zoom)),
        )
        #: The images in one sample.
        self.batch = (declared[0] or 1) if len(declared) == 4 else 1
        extent = self.size[::-1]
        one = (self._channels, *extent) if self._layout == "nchw" else (*extent, self._channels)
        self.shape = (self.batch, *one) if len(declared) == 4 else one
        spec.fixed(self.shape)

    def __repr__(self) -> str:
        return f"Preprocessor({self._settings!r})"

    def __call__(self, images: Sequence[Image.Image], where: str) -> Feed:
        values = np.empty(self.shape, self._dtype)
        rows = values.reshape(self.batch, *self.shape[-3:])
        planes = rows if self._layout == "nchw" else rows.transpose(0, 3, 1, 2)
        order = list(range(self._channels))
        if self._settings.channels == "bgr":
            order[:3] = order[:3][::-1]
        resizes = [resize_geometry(image.size, self.size, self._settings, where) for image in images]
        for row, image, geometry in zip(planes, images, resizes, strict=True):
            pixels = self._pixels(image, geometry)
            for channel, source in enumerate(order):
                row[channel] = self._normalise(pixels[..., source], channel)
        return values, resizes

    def _pixels(self, image: Image.Image, geometry: ResizeGeometry) -> Array:
        if image.mode == "F":
            grey = np.asarray(self._resize(image, geometry)).clip(0, 255)
            return np.dstack([grey, grey, grey, np.full_like(grey, 255)])
        if image.mode == "P":
            image = image.convert("RGBA")
        return np.atleast_3d(np.asarray(self._resize(image.convert(_MODES[self._channels]), geometry)))

    def _normalise(self, plane: Array, channel: int) -> Array:
        if self._dtype.kind != "f":
            # An integer input takes the bytes themselves, moved down for int8 as TensorFlow Lite does.
            return np.rint(plane.astype(np.float32)) - (128 if self._dtype == np.int8 else 0)
        settings = self._settings
        mean, std = (values[channel % len(values)] for values in (settings.mean, settings.std))
        is_bytes = plane.dtype == np.uint8
        levels = np.arange(256.0) if is_bytes else plane.astype(np.float64)
        values: Array = ((levels * settings.scale / 255 - mean) / std).astype(self._dtype)
        return values.take(plane) if is_bytes else values

    def _resize(self, image: Image.Image, geometry: ResizeGeometry) -> Image.Image:
        left, top, right, bottom = geometry.placement
        resampling, pad = Image.Resampling[self._settings.interpolation.upper()], self._settings.pad
        # Only the kept region is resampled, since a thin strip would grow enormous.
        image = image.resize((right - left, bottom - top), resampling, geometry.region)
        if image.size == self.size:
            return image
        bars = (pad, pad, pad, 255)[: len(image.getbands())]
        canvas = Image.new(image.mode, self.size, bars if len(bars) > 1 else pad)
        canvas.paste(image, (left, top))
        return canvas
