import numpy as np
import pytest
from PIL import Image

from npubench.models.data.settings import Preprocess, Source
from npubench.models.data.sources import open_source
from npubench.models.inputs import InputSpec

FLOAT = np.dtype(np.float32)
BOX = (70, 50, 110, 90)
RESIZES = [{"resize": "stretch"}, {"resize": "letterbox"}, {"resize": "crop", "crop_fraction": 0.875}]


def marked(width, height):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 255
    return pixels


def samples(data, batch=1, **settings):
    spec = InputSpec("x", (batch, 3, 96, 128), FLOAT, FLOAT, batch_axis=0)
    return list(open_source(Source(path=data), [spec], Preprocess(pad=0, **settings)))


def bounds(mask):
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


@pytest.mark.parametrize("settings", RESIZES, ids=lambda settings: settings["resize"])
@pytest.mark.parametrize("size", [(240, 130), (150, 170), (160, 120)])
def test_a_box_and_a_mask_in_the_input_go_back_to_the_source(settings, size):
    (sample,) = samples(marked(*size)[None], **settings)
    (geometry,), seen = sample.geometry["x"], sample.feeds["x"][0, 0] > 0.5
    np.testing.assert_allclose(geometry.to_source(bounds(seen)[None]), [BOX], atol=1)
    for mask, slack in ((seen, 1), (seen[::2, ::2], 4)):
        restored = geometry.mask_to_source(mask)
        assert restored.shape == size[::-1]
        np.testing.assert_allclose(bounds(restored), BOX, atol=slack)


def test_what_a_crop_cut_off_is_filled():
    (sample,) = samples(marked(256, 96)[None], resize="crop")
    restored = sample.geometry["x"][0].mask_to_source(np.ones((96, 128), np.uint8), fill=255)
    assert restored[0].tolist() == [255] * 64 + [1] * 128 + [255] * 64


def test_each_file_of_a_batch_has_its_own_geometry_and_each_sample_its_place(tmp_path):
    sizes = [(240, 130), (150, 170), (128, 96), (200, 100)]
    for index, size in enumerate(sizes):
        Image.fromarray(marked(*size)).save(tmp_path / f"{index}.png")
    found = [(x.index, [each.source_size for each in x.geometry["x"]]) for x in samples(tmp_path, batch=2)]
    assert found == [(0, sizes[:2]), (1, sizes[2:])]
    assert samples(np.zeros((1, 3, 96, 128), np.float32))[0].geometry == {}
