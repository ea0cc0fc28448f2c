"""Opening data for made-up inputs."""

import numpy as np
from PIL import Image

from npubench.models.data.settings import Preprocess, Source
from npubench.models.data.sources import open_source
from npubench.models.inputs import InputSpec


def spec(shape, name="x", dtype=np.float32):
    return InputSpec(name, shape, np.dtype(dtype), np.dtype(dtype), batch_axis=0 if len(shape) > 1 else None)


def opened(data, *specs, **preprocess):
    return open_source(Source.model_validate(data), specs, Preprocess(**preprocess))


def stacked(dataset, name="x"):
    return np.stack([sample.feeds[name] for sample in dataset])


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def grey_images(folder, levels):
    """A folder of flat images, from file name to grey level."""
    for name, level in levels.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), level).save(folder / name, "PNG")
    return folder
