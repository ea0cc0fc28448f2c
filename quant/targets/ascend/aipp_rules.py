"""Checking an AIPP block as ATC does, and filling in its defaults."""

from collections.abc import Mapping, Sequence
from typing import Any

from npubench.errors import InputError
from npubench.quant.core.float16 import FP16_MAX
from npubench.quant.targets.ascend.aipp import CHANNELS, Aipp
from npubench.quant.targets.ascend.soc import Soc

_NARROW_YUV_TO_BGR = (298, 516, 0, 298, -100, -208, 298, 0, 409)
_RGB_TO_NARROW_YUV = (66, 129, 25, -38, -74, 112, 112, -94, -18)
_MATRIX_KEYS = [f"matrix_r{row}c{column}" for row in range(3) for column in range(3)]
_DEFAULT_BIAS = (16, 128, 128)
_LARGEST_SIDE = 4096
_LARGEST_PADDING = 32


class AippError(InputError):
    """The block breaks one of AIPP's rules, or does not fit the model."""


def fit_aipp(block: Mapping[str, Any], shape: Sequence[int], soc: Soc) -> Aipp:
    """Check an AIPP block as ATC does, and fit it to an input.

    `shape` is that of the model's input. Keys whose switch is off are ignored.
    """
    _check_supported(block)
    input_format = block["input_format"]
    available = CHANNELS[input_format]
    _require(
        len(shape) == 4 and shape[1] <= available,
        f"{input_format} gives NCHW with up to {available} channels, but the input is {list(shape)}.",
    )
    size = (shape[2], shape[3])
    source, crop, padding = _geometry(block, size, soc)
    is_yuv = input_format == "YUV420SP_U8"
    matrix, input_bias, output_bias = None, (0, 0, 0), (0, 0, 0)
    if block.get("csc_switch"):
        _require(available > 1, "YUV400_U8 has no colour to convert: set csc_switch to false.")
        defaults = _NARROW_YUV_TO_BGR if is_yuv else _RGB_TO_NARROW_YUV
        pairs = zip(_MATRIX_KEYS, defaults, strict=True)
        matrix = tuple(_number(block, key, -32768, 32767, default) for key, default in pairs)
        # RGB to grey leaves the last two rows zero, and has no bias unless the file gives one.
        bias_defaults = _DEFAULT_BIAS if is_yuv or any(matrix[3:]) else (0, 0, 0)
        stem = "input_bias" if is_yuv else "output_bias"
        first, second, third = (_number(block, f"{stem}_{i}", 0, 255, x) for i, x in enumerate(bias_defaults))
        bias = (first, second, third)
        input_bias, output_bias = (bias, output_bias) if is_yuv else (input_bias, bias)
    return Aipp(
        input_format=input_format,
        source=source,
        crop=crop,
        padding=padding,
        padding_value=_number(block, "padding_value", -FP16_MAX, FP16_MAX) if any(padding) else 0,
        rbuv_swap=block.get("rbuv_swap_switch", False),
        ax_swap=block.get("ax_swap_switch", False),
        matrix=matrix,
        input_bias=input_bias,
        output_bias=output_bias,
        mean=tuple(_number(block, f"mean_chn_{i}", 0, 255) for i in range(4)),
        minimum=tuple(_number(block, f"min_chn_{i}", 0, 255) for i in range(4)),
        scale=tuple(_number(block, f"var_reci_chn_{i}", -FP16_MAX, FP16_MAX, 1) for i in range(4)),
        channels=shape[1],
    )


def _check_supported(block: Mapping[str, Any]) -> None:
    mode = block.get("aipp_mode")
    _require(mode != "dynamic", "Dynamic AIPP (aipp_mode: dynamic) is not simulated. Use aipp_mode: static.")
    _require(mode == "static", "aipp_mode is required: add `aipp_mode: static`.")
    _require(block.get("input_format") in CHANNELS, f"input_format must be one of {', '.join(CHANNELS)}.")
    for key in ("resize", "support_rotation", "single_line_mode"):
        _require(not block.get(key), f"AIPP does not support {key}: set it to false.")
    _require(
        not block.get("related_input_name"), "related_input_name is for Caffe models: use related_input_rank."
    )


def _geometry(
    block: Mapping[str, Any], size: tuple[int, int], soc: Soc
) -> tuple[tuple[int, int], tuple[int, int, int, int], tuple[int, int, int, int]]:
    crops, pads = block.get("crop", False), block.get("padding", False)
    height, width = (_number(block, f"src_image_size_{axis}", 0, _LARGEST_SIDE) for axis in "hw")
    _require(
        bool(height and width) or not (crops or pads),
        "crop and padding need src_image_size_w and src_image_size_h.",
    )
    source = (height or size[0], width or size[1])
    _require(
        source[1] >= 2 and max(source) <= _LARGEST_SIDE,
        f"The image must be 2 to {_LARGEST_SIDE} wide and high.",
    )
    top, left, (height, width) = 0, 0, source
    if crops:
        top, left = (_number(block, f"load_start_pos_{axis}", 0, _LARGEST_SIDE - 1) for axis in "hw")
        height, width = (_number(block, f"crop_size_{axis}", 0, _LARGEST_SIDE) for axis in "hw")
        _require(bool(height and width) or not pads, "With padding, crop needs crop_size_w and crop_size_h.")
        height, width = height or size[0], width or size[1]
        _require(
            top + height <= source[0] and left + width <= source[1],
            f"The {width}x{height} crop at ({left}, {top}) leaves the {source[1]}x{source[0]} image.",
        )
    if block["input_format"] == "YUV420SP_U8":
        _require(
            not any(x % 2 for x in (*source, top, left)),
            "YUV420SP_U8 needs an even src_image_size and load_start_pos.",
        )
    above, below, before, after = (
        _number(block, f"{side}_padding_size", 0, _LARGEST_PADDING) if pads else 0
        for side in ("top", "bottom", "left", "right")
    )
    result = (above + height + below, before + width + after)
    _require(
        not pads or result[1] <= soc.aipp_widest_padded,
        f"{soc.name} pads to a width of at most {soc.aipp_widest_padded}, not {result[1]}.",
    )
    _require(
        result == size,
        f"AIPP gives {result[1]}x{result[0]} pixels but the model takes {size[1]}x{size[0]}. Change "
        "src_image_size, crop or padding.",
    )
    return source, (top, left, height, width), (above, below, before, after)


def _number(block: Mapping[str, Any], key: str, low: float, high: float, default: int = 0) -> Any:
    value = block.get(key, default)
    _require(low <= value <= high, f"{key} is {value:g}, outside {low:g} to {high:g}.")
    return value


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise AippError(message)
