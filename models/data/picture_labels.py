"""The true matte or picture of each evaluation sample."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from npubench.errors import InputError
from npubench.findings import name_some
from npubench.models.data.folders import list_data
from npubench.models.data.settings import Preprocess, Source
from npubench.models.data.sources import StoredDataset, open_source
from npubench.models.graph import Array, TensorSpec
from npubench.models.inputs import InputSpec

_FLOAT = np.dtype(np.float32)


def read_picture_labels(
    labels: Path | Array,
    output: TensorSpec,
    data: StoredDataset,
    geometry: Preprocess,
    value_range: tuple[float, float],
    is_matte: bool,
) -> Array:
    """Entries of the output's shape in `value_range`, resized as the inputs are, and mapped from disk."""
    low, high = value_range
    pixels_to_range = {"scale": high - low, "mean": (-low,), "std": (1.0,), "layout": None}
    settings = geometry.model_copy(update=pixels_to_range | ({"pad": 0} if is_matte else {}))
    spec = InputSpec(output.name, output.shape, _FLOAT, _FLOAT)
    origin = str(labels) if isinstance(labels, Path) else "The array of labels"
    if isinstance(labels, Path) and (listing := list_data(labels)).kind == "pictures":
        files = _paired(listing.files, data.sample_files(len(listing.files)) or data.sample_files(len(data)))
        entries = _read_pictures(files, spec, settings, is_matte)
    else:
        source = open_source(Source(path=labels), [spec], settings)
        entries = (sample.feeds[output.name] for sample in source)
    with tempfile.TemporaryFile() as file:
        count, least, most = 0, np.inf, -np.inf
        for entry in entries:
            file.write(entry.data)
            count, least, most = count + 1, min(least, entry.min()), max(most, entry.max())
        if count != len(data):
            raise InputError(f"{origin} has {count} labels, but {data.origin} has {len(data)} samples.")
        # Resampled floats overshoot a little; another range is far out.
        slack = (high - low) / 4
        if least < low - slack or most > high + slack:
            raise InputError(
                f"{origin} spans {least:g} to {most:g}, but the output {output.name!r} spans {low:g} to {high:g}. "
                "Rescale the labels, save them as uint8, or give a picture's range with --value-range."
            )
        file.flush()
        values = np.memmap(file, _FLOAT, "r+", shape=(count, *output.shape))
    if is_matte and most == np.float32(1 / 255):
        # A mask saved as the bytes 0 and 1.
        values *= 255
    return values


def _paired(labels: Sequence[Path], inputs: Sequence[Path]) -> Sequence[Path]:
    """By name where the two folders share names, and otherwise in order."""
    by_stem = {file.stem: file for file in labels}
    missing = [file.name for file in inputs if file.stem not in by_stem]
    if len(by_stem) < len(labels) or len(missing) == len(inputs):
        return labels
    if missing:
        raise InputError(f"{labels[0].parent} has no label for {name_some(missing)}. Give each picture one.")
    return [by_stem[file.stem] for file in inputs]


def _read_pictures(
    files: Sequence[Path], spec: InputSpec, settings: Preprocess, is_matte: bool
) -> Iterator[Array]:
    from npubench.models.data.pictures import Preprocessor, read_picture

    preprocess = Preprocessor(spec, settings, read_picture(files[0]).size)
    for start in range(0, len(files) - preprocess.batch + 1, preprocess.batch):
        pictures = [read_picture(file) for file in files[start : start + preprocess.batch]]
        for index, picture in enumerate(pictures):
            # A cut-out keeps its matte in the alpha channel.
            if is_matte and "A" in picture.getbands() and np.asarray(picture.getchannel("A")).min() < 255:
                pictures[index] = picture.getchannel("A")
        yield preprocess(pictures, str(files[start]))
