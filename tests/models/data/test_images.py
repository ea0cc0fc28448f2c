import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from npubench.errors import InputError
from npubench.models import limits

from support.data_files import grey_images, opened, pixels, spec, stacked

WIDE = spec((1, 3, 4, 8))


def read(image, folder, declared=WIDE, name="p.png", **preprocess):
    """The image as an input, in HWC and 0..255."""
    image.save(folder / name)
    return stacked(opened(folder / name, declared, scale=255, **preprocess))[0, 0].transpose(1, 2, 0)


@pytest.mark.parametrize(
    ("mode", "colour", "name", "expected"),
    [
        ("L", 90, "p.png", (90, 90, 90)),
        ("1", 1, "p.png", (255, 255, 255)),
        ("LA", (90, 10), "p.png", (90, 90, 90)),
        ("P", (200, 100, 50), "p.png", (200, 100, 50)),
        ("RGBA", (200, 100, 50, 10), "p.PNG", (200, 100, 50)),
        ("CMYK", (55, 155, 205, 0), "p.tif", (200, 100, 50)),
    ],
)
def test_every_mode_gives_the_right_pixels(tmp_path, mode, colour, name, expected):
    assert (read(Image.new(mode, (8, 4), colour), tmp_path, name=name) == expected).all()


@pytest.mark.parametrize("name", ["p.png", "p.tif", "p.pgm"])
def test_a_16_bit_ramp_keeps_its_levels(tmp_path, name):
    ramp = np.arange(256).reshape(16, 16)
    values = read(Image.fromarray((ramp * 257).astype(np.uint16)), tmp_path, spec((1, 3, 16, 16)), name)
    np.testing.assert_allclose(values, np.dstack([ramp] * 3), atol=1e-4)


def test_exif_rotation_is_applied(tmp_path):
    sideways = np.zeros((8, 4), np.uint8)
    sideways[:4] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(sideways).save(tmp_path / "p.jpg", exif=exif, quality=100)
    values = stacked(opened(tmp_path, WIDE, resize="none"))[0, 0, 0]
    np.testing.assert_allclose(values, [[0] * 4 + [1] * 4] * 4, atol=0.02)


def test_files_and_uint8_arrays_take_one_path(tmp_path):
    stored = pixels(1, 8, 16, 3)
    Image.fromarray(stored[0]).save(tmp_path / "p.png")
    settings = {"mean": (0.1, 0.2, 0.3), "std": (0.5, 0.25, 0.2), "channels": "bgr"}
    whole = spec((1, 3, 8, 16))
    expected = ((stored[..., ::-1] / 255 - settings["mean"]) / settings["std"]).astype(np.float32)
    np.testing.assert_array_equal(
        stacked(opened(tmp_path, whole, **settings))[0], expected.transpose(0, 3, 1, 2)
    )
    for declared in (whole, WIDE, spec((1, 4, 8, 3))):
        for array in (stored, stored[0], stored.transpose(0, 3, 1, 2)):
            from_array = opened(array, declared, **settings)
            np.testing.assert_array_equal(
                stacked(from_array), stacked(opened(tmp_path, declared, **settings))
            )
            assert "uint8-pictures" in [finding.code for finding in from_array.findings]


def test_bytes_stay_bytes_where_the_source_or_the_input_says_so(tmp_path):
    stored = pixels(1, 4, 8, 3)
    as_stored = opened({"path": stored, "as_stored": True}, WIDE)
    np.testing.assert_array_equal(stacked(as_stored)[0], stored.transpose(0, 3, 1, 2))
    Image.fromarray(stored[0]).save(tmp_path / "p.png")
    np.testing.assert_array_equal(stacked(opened(tmp_path, spec((1, 4, 8, 3), dtype=np.uint8)))[0], stored)


def test_crop_resizes_the_short_side_and_keeps_the_centre(tmp_path):
    image = Image.fromarray(pixels(40, 60, 3))
    values = read(image, tmp_path, spec((1, 3, 16, 16)), resize="crop", crop_fraction=0.8)
    expected = image.resize((30, 20), Image.Resampling.BILINEAR).crop((7, 2, 23, 18))
    np.testing.assert_array_equal(values, expected)


def test_letterbox_keeps_the_aspect_between_bars(tmp_path):
    values = read(Image.new("RGB", (20, 20), (200, 200, 200)), tmp_path, resize="letterbox")
    assert (values.transpose(0, 2, 1) == [114, 114, 200, 200, 200, 200, 114, 114]).all()


def test_without_resizing_a_image_of_another_size_is_named(tmp_path):
    with pytest.raises(InputError, match=r"p\.png is 5x5 but 8x4 is needed"):
        read(Image.new("RGB", (5, 5)), tmp_path, resize="none")


def test_the_first_image_fixes_dynamic_sizes(tmp_path):
    Image.new("RGB", (30, 10)).save(tmp_path / "p.png")
    assert opened(tmp_path, spec((None, 3, None, None))).shapes == {"x": (1, 3, 10, 30)}
    assert opened(tmp_path, spec((None, 3, 5, None))).shapes == {"x": (1, 3, 5, 15)}
    assert opened(tmp_path, spec((None, 28, 28))).shapes == {"x": (1, 28, 28)}


def test_samples_name_their_files_and_fill_a_batch(tmp_path):
    grey_images(tmp_path, {"cat/1.png": 10, "dog/1.png": 20})
    files = [sample.images["x"] for sample in opened(tmp_path, WIDE)]
    assert files == [tmp_path / "cat/1.png", tmp_path / "dog/1.png"]
    assert stacked(opened(tmp_path, spec((2, 1, 1, 1)), scale=255)).ravel().tolist() == [10, 20]
    with pytest.raises(InputError, match="takes them 3 at a time"):
        opened(tmp_path, spec((3, 1, 4, 4)))


def test_the_digest_covers_the_preprocessing(tmp_path):
    grey_images(tmp_path, {"1.png": 10})
    assert opened(tmp_path, WIDE).digest() != opened(tmp_path, WIDE, mean=0.5).digest()


def test_an_unreadable_or_enormous_image_is_named(tmp_path, monkeypatch):
    grey_images(tmp_path, {"1.png": 10})
    (tmp_path / "2.png").write_bytes((tmp_path / "1.png").read_bytes()[:45])
    with pytest.raises(InputError, match=r"Cannot read the image .*2\.png"):
        list(opened(tmp_path, WIDE))
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 15)
    with pytest.raises(InputError, match=r"1\.png is over the limit"):
        opened(tmp_path, WIDE)


def test_a_video_that_is_cut_short_is_stated(tmp_path):
    path = tmp_path / "clip.avi"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 25, (32, 32))
    for frame in pixels(30, 32, 32, 3):
        writer.write(frame)
    writer.release()
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (finding,) = opened(path, WIDE).findings
    assert (finding.code, "of about 30 frames" in finding.message) == ("video-cut-short", True)


def test_a_video_gives_its_frames_in_rgb(tmp_path):
    path = tmp_path / "片段 1.avi"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 25, (32, 16))
    for red in (50, 120, 200):
        writer.write(np.full((16, 32, 3), (10, 90, red), np.uint8))
    writer.release()
    frames = stacked(opened(path, WIDE, scale=255))
    np.testing.assert_allclose(frames[:, 0, :, 0, 0], [[50, 90, 10], [120, 90, 10], [200, 90, 10]], atol=5)
    assert opened(path, WIDE).findings == ()
    path.write_text("no video")
    with pytest.raises(InputError, match="Cannot decode the video"):
        opened(path, WIDE)
