import numpy as np
import pytest

from npubench.errors import InputError
from npubench.quant.targets.ascend.aipp_config import read_blocks
from npubench.quant.targets.ascend.aipp_rules import fit_aipp
from npubench.quant.targets.ascend.soc import SOCS

from support.shared import SHARED_DATA, needs_shared


@pytest.fixture
def aipp(tmp_path):
    def read(keys, shape=(1, 3, 2, 2)):
        text = b"\xef\xbb\xbf# \xb2\xe2\xca\xd4\r\naipp_op{\r\n\taipp_mode :static " + keys.encode() + b"}"
        (tmp_path / "aipp.cfg").write_bytes(text)
        return fit_aipp(read_blocks(tmp_path / "aipp.cfg")[0], shape, SOCS["Ascend310P3"])

    return read


@pytest.mark.parametrize(("swap", "chroma"), [("false", [90, 200]), ("true", [200, 90])])
def test_default_conversion_is_narrow_bt601_in_bgr_order(aipp, swap, chroma):
    stored = np.uint8([120, 120, 120, 255, *chroma]).reshape(1, 3, 2, 1)
    result = aipp(f"input_format: YUV420SP_U8 csc_switch: true rbuv_swap_switch: {swap}").apply(stored)
    y, u, v = 104, -38, 72
    expected = [(298 * y + 516 * u) >> 8, (298 * y - 100 * u - 208 * v) >> 8, (298 * y + 409 * v) >> 8]
    assert result[0, :, 0, 0].tolist() == expected
    assert result[0, 2, 1, 1] == 255


def test_crop_then_normalise_then_pad(aipp):
    keys = """input_format: RGB888_U8 src_image_size_w: 4 src_image_size_h: 3 rbuv_swap_switch: true
        crop: true load_start_pos_w: 2 load_start_pos_h: 1 crop_size_w: 1 crop_size_h: 2
        padding: true left_padding_size: 1 padding_value: 7
        mean_chn_0: 10 min_chn_0: 0.5 var_reci_chn_0: 0.1"""
    result = aipp(keys).apply(np.arange(36, dtype=np.uint8).reshape(1, 3, 4, 3))
    first = np.float16([20 - 10.5, 32 - 10.5]) * np.float16(0.1)
    assert result[0].tolist() == [[[7, first[0]], [7, first[1]]], [[7, 19], [7, 31]], [[7, 18], [7, 30]]]


@pytest.mark.parametrize(
    ("keys", "pixel", "expected"),
    [
        ("input_format: XRGB8888_U8", [1, 2, 3, 4], [1, 2, 3]),
        ("input_format: XRGB8888_U8 ax_swap_switch: true", [1, 2, 3, 4], [2, 3, 4]),
        ("input_format: YUV400_U8", [9], [9]),
        ("input_format: RGB888_U8 csc_switch: true", [255, 0, 0], [81, 90, 239]),
        ("input_format: RGB888_U8 crop: false crop_size_w: 9999 matrix_r0c0: 5", [1, 2, 3], [1, 2, 3]),
    ],
)
def test_formats(aipp, keys, pixel, expected):
    result = aipp(keys, (1, len(expected), 2, 2)).apply(np.tile(np.uint8(pixel), (1, 2, 2, 1)))
    assert result[0, :, 0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("", "input_format"),
        ("input_format: RGB888_U8 mean_0: 1", "mean_0"),
        ("input_format: RGB888_U8 mean_chn_0: 256", "mean_chn_0 is 256"),
        ("input_format: RGB888_U8 resize: true", "resize"),
        ("input_format: RGB888_U8 crop: true", "src_image_size"),
        ("input_format: RGB888_U8 src_image_size_w: 4 src_image_size_h: 4", "gives 4x4"),
        ("input_format: YUV400_U8", "up to 1 channels"),
        (
            "input_format: YUV420SP_U8 src_image_size_w: 4 src_image_size_h: 4 crop: true "
            "load_start_pos_w: 1",
            "even",
        ),
        (
            "input_format: RGB888_U8 src_image_size_w: 4 src_image_size_h: 4 crop: true load_start_pos_h: 3",
            "leaves",
        ),
    ],
)
def test_broken_rules_are_named(aipp, keys, cause):
    with pytest.raises(InputError, match=cause):
        aipp(keys)


@needs_shared
def test_real_files_work_as_saved():
    files = sorted((SHARED_DATA / "aipp").glob("*.cfg"))
    assert len(files) > 10
    for file in files:
        side = int(last) if (last := file.stem.split("_")[-1]).isdecimal() and last != "255" else 224
        (block,), shape = read_blocks(file), (1, 3, side, side)
        if file.stem == "dynamic":
            with pytest.raises(InputError, match="Dynamic AIPP"):
                fit_aipp(block, shape, SOCS["Ascend310"])
            continue
        aipp = fit_aipp(block, shape, SOCS["Ascend310"])
        assert aipp.apply(np.full(aipp.stored_dims(1), 128, np.uint8)).shape == shape
