"""One input's values, sample after sample, from one kind of store."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from math import prod
from pathlib import Path

import numpy as np

from npubench.errors import InputError
from npubench.findings import Finding
from npubench.models.data.arrays import AnyArray, StoredArray, check_numeric
from npubench.models.data.fitting import IMAGE_CHANNELS, Fit, convert, fit_array, layout_of
from npubench.models.data.geometry import Feed
from npubench.models.data.settings import Preprocess, Source
from npubench.models.graph import Array
from npubench.models.inputs import InputSpec, Shape, show_shape, static_specs

# Of the frames that a container announces, which is an estimate.
_FEWEST_DECODED = 0.9


class Stream(ABC):
    """The samples that one file, folder or array holds for one input."""

    count: int
    shape: Shape
    #: The files or arrays that are read, and whatever else decides the values: what a digest covers.
    contents: Sequence[Path | Array]
    recipe: str
    #: The image file behind each sample, where each has exactly one.
    images: Sequence[Path] = ()
    preprocessed = False
    #: The rows or images at the end that are too few to fill a batch.
    left_out = 0
    findings: tuple[Finding, ...] = ()

    @abstractmethod
    def __iter__(self) -> Iterator[Feed]:
        """Each sample's values, with how its images were resized."""


class ArrayStream(Stream):
    """Input values from an array."""

    def __init__(self, array: AnyArray, spec: InputSpec, fit: Fit) -> None:
        self._array, self._spec, self._fit = array, spec, fit
        self.count, self.shape, self.left_out = fit.count, fit.shape, fit.left_out
        self.contents = [array.path if isinstance(array, StoredArray) else array.values]
        self.recipe = f"{fit} {array.member if isinstance(array, StoredArray) else array.dtype}"
        if fit.layout:
            message = (
                f"The arrays for {spec.name!r} were transposed to {fit.layout.upper()}, the model's layout."
            )
            self.findings = (Finding("transposed-data", message, "note"),)

    def __iter__(self) -> Iterator[Feed]:
        for index, piece in enumerate(self._pieces()):
            where = f"Sample {index} (counting from 0) of {self._array}, for the input {self._spec.name!r},"
            yield convert(self._fit.arrange(piece), self._spec.dtype, where), []

    def _pieces(self) -> Iterator[Array]:
        if not self.left_out:
            return self._array.pieces(self.count)
        rows = self._array.pieces(self._array.shape[0])
        return (np.stack(list(islice(rows, self._fit.stored[0]))) for _ in range(self.count))


class PixelStream(ArrayStream):
    """uint8 images in an array, which give what the same images would as files."""

    preprocessed = True

    def __init__(self, array: AnyArray, spec: InputSpec, fit: Fit, settings: Preprocess) -> None:
        from npubench.models.data.images import Preprocessor

        super().__init__(array, replace(spec, dtype=array.dtype), fit)
        self._channels_first = layout_of(spec.shape or fit.shape, settings.layout) == "nchw"
        height, width = fit.shape[2:] if self._channels_first else fit.shape[1:3]
        self._preprocess = Preprocessor(spec, settings, (width, height))
        self.shape = self._preprocess.shape
        self.recipe += repr(self._preprocess)
        message = (
            f"The uint8 arrays for {spec.name!r} were taken as images, with pixels scaled to "
            f"0..{settings.scale:g} before the mean and std. --scale sets that range."
        )
        self.findings += (
            Finding("uint8-pictures", message, "note" if settings.model_fields_set else "warning"),
        )

    def __iter__(self) -> Iterator[Feed]:
        from npubench.models.data.images import from_pixels

        for batch, _ in super().__iter__():
            rows = batch.transpose(0, 2, 3, 1) if self._channels_first else batch
            yield self._preprocess([from_pixels(row) for row in rows], f"Each image of {self._array}")


class ImageStream(Stream):
    """Input values from image files."""

    preprocessed = True

    def __init__(self, files: Sequence[Path], spec: InputSpec, settings: Preprocess) -> None:
        from npubench.models.data.images import Preprocessor, read_image

        self._files = self.contents = files
        self._preprocess = Preprocessor(spec, settings, read_image(files[0]).size)
        self.shape, self.recipe = self._preprocess.shape, repr(self._preprocess)
        self.batch = self._preprocess.batch
        self.count, self.left_out = _batches(len(files), self.batch, files[0].parent, spec)
        self.images = files if self.batch == 1 else ()
        self.findings = _sized_by(f"the first image, {files[0].name}", spec, self.shape)

    def __iter__(self) -> Iterator[Feed]:
        from npubench.models.data.images import read_image, read_together

        def read(index: int) -> Feed:
            files = self._files[index * self.batch : (index + 1) * self.batch]
            return self._preprocess([read_image(file) for file in files], " or ".join(map(str, files)))

        return read_together(read, self.count)


class VideoStream(Stream):
    """Input values from the frames of a video."""

    preprocessed = True

    def __init__(self, path: Path, spec: InputSpec, settings: Preprocess) -> None:
        from npubench.models.data.images import Preprocessor
        from npubench.models.data.video import count_frames, is_mirrored, read_frames

        frames, announced = count_frames(path)
        height, width, _ = next(read_frames(path)).shape
        self._path, self.contents = path, [path]
        self._preprocess = Preprocessor(spec, settings, (width, height))
        self.shape, self.recipe = self._preprocess.shape, repr(self._preprocess)
        # A baseline that scored such a clip turned, and not mirrored, saw other data.
        self.recipe += " mirrored" if is_mirrored(path) else ""
        self.count, self.left_out = _batches(frames, self._preprocess.batch, path, spec)
        self.findings = _sized_by(f"the frames of {path.name}", spec, self.shape)
        if frames < _FEWEST_DECODED * announced - 1:
            message = f"Only {frames:,} of about {announced:,} frames of {path} decode. It may be cut short."
            self.findings += (Finding("video-cut-short", message),)

    def __iter__(self) -> Iterator[Feed]:
        from npubench.models.data.images import from_pixels
        from npubench.models.data.video import read_frames

        frames = map(from_pixels, read_frames(self._path))
        for _ in range(self.count):
            yield self._preprocess(list(islice(frames, self._preprocess.batch)), str(self._path))


def array_stream(array: AnyArray, spec: InputSpec, source: Source, settings: Preprocess) -> Stream:
    """Open an array as input values, or as images if it holds uint8 pixels."""
    check_numeric(array)
    fit = fit_array(array, spec, source, settings.layout)
    if array.dtype == np.uint8 and not source.as_stored and (any_size := _at_any_size(spec, settings)):
        fit = fit or fit_array(array, any_size, source, layout_of(spec.shape or (), settings.layout))
        if fit:
            return PixelStream(array, spec, fit, settings)
    if fit is None:
        raise InputError(
            f"{array} has shape {show_shape(array.shape)}, which is neither one sample for the input {spec} "
            "nor a whole number of them along its first axis. All samples must have the model's one shape: "
            "resize or pad them, or check that this is the right file."
        )
    return ArrayStream(array, spec, fit)


def raw_stream(path: Path, spec: InputSpec) -> Stream:
    """Open a bin file. It has no header, so it must be one sample, in the type that the model declares."""
    (static,) = static_specs([spec])
    size, expected = path.stat().st_size, prod(static.shape) * spec.file_dtype.itemsize
    if size != expected:
        raise InputError(
            f"{path} has {size:,} bytes, but one sample for the input {spec.name!r} ({spec.file_dtype} "
            f"{show_shape(static.shape)}) has {expected:,}. A bin file holds one sample; an npy can hold any."
        )
    return ArrayStream(StoredArray(path, static.shape, spec.file_dtype), spec, Fit(1, static.shape))


def _at_any_size(spec: InputSpec, settings: Preprocess) -> InputSpec | None:
    """`spec` with its height and width open, if it is a float input that takes images."""
    if spec.dtype.kind != "f" or spec.shape is None or len(spec.shape) != 4:
        return None
    channel_axis = 1 if layout_of(spec.shape, settings.layout) == "nchw" else 3
    if spec.shape[channel_axis] not in IMAGE_CHANNELS:
        return None
    kept = (0, channel_axis)
    return replace(spec, shape=tuple(size if axis in kept else None for axis, size in enumerate(spec.shape)))


def _sized_by(what: str, spec: InputSpec, shape: Shape) -> tuple[Finding, ...]:
    if spec.default_shape is not None:
        return ()
    message = f"The input {spec} was fixed at {show_shape(shape)} by {what}. --shape chooses another size."
    return (Finding("shape-from-picture", message, "note"),)


def _batches(images: int, batch: int, holder: Path, spec: InputSpec) -> tuple[int, int]:
    if images < batch:
        raise InputError(
            f"{holder} has {images} images, but the input {spec} takes them {batch} at a time. Give at "
            f"least {batch}, or export the model with a batch of 1."
        )
    return divmod(images, batch)
