"""VPC: cropping, resizing and pasting."""

from collections.abc import Sequence

import cv2
import numpy as np

from npubench.backends.ascend.dvpp.descriptors import DvppImage, PicDesc, Roi, image_of, require
from npubench.backends.ascend.dvpp.formats import FORMATS, NV12, NV21
from npubench.backends.ascend.runtime.state import Runtime
from npubench.models.graph import Array

_SMALLEST = (10, 6)
_LARGEST_INPUT = 8192
_LARGEST_ANY_FORMAT = 4096
_LARGEST_STRIDE = 16384
_LARGEST_SHRINK = 32
_PASTE_ALIGNMENT = 16
# Huawei's own filter is not published; bicubic stands in for it.
_OPENCV_FILTERS = {"bilinear": cv2.INTER_LINEAR, "nearest": cv2.INTER_NEAREST, "high-order": cv2.INTER_CUBIC}


class Transfer:
    """One region of one picture, scaled into a region of another. No region means the whole picture."""

    def __init__(
        self,
        runtime: Runtime,
        source: PicDesc,
        target: PicDesc,
        crop: Roi | None,
        paste: Roi | None,
        mode: int,
    ) -> None:
        soc, rules = runtime.soc.name, runtime.soc.dvpp
        require(mode in rules.filters, f"{soc} has interpolation modes {list(rules.filters)}, not {mode}.")
        self._filter = rules.filters[mode]
        side = _LARGEST_INPUT if source.format in (NV12, NV21) else _LARGEST_ANY_FORMAT
        self._source = _checked(runtime, source, "the input", (side, side), writes=False)
        require(
            target.format in rules.vpc_output_formats,
            f"{soc}'s VPC writes only "
            f"{', '.join(FORMATS[x].name for x in sorted(rules.vpc_output_formats))}.",
        )
        largest = (_LARGEST_ANY_FORMAT, rules.vpc_tallest_output)
        self._target = _checked(runtime, target, "the output", largest, writes=True)
        self._crop = crop = _checked_roi(crop, self._source, "crop")
        self._paste = paste = _checked_roi(paste, self._target, "paste")
        if paste.left % _PASTE_ALIGNMENT:
            runtime.warn(
                "dvpp-rule", f"the paste region's left edge should be a multiple of {_PASTE_ALIGNMENT}."
            )
        for before, after in ((crop.width, paste.width), (crop.height, paste.height)):
            require(
                before <= after * _LARGEST_SHRINK and after <= before * rules.vpc_largest_scale,
                f"scaling {before} pixels to {after} is outside 1/{_LARGEST_SHRINK} to "
                f"{rules.vpc_largest_scale}.",
            )
        self.regions = [self._source.region, self._target.region]

    def run(self) -> None:
        sources, targets = self._source.within(self._crop), self._target.within(self._paste)
        if len(sources) == 1:
            sources += [np.full((2, 2), 128, np.uint8)] * 2
        if self._source.format.is_rgb != self._target.format.is_rgb:
            scaled = [resize(plane, targets[0].shape, self._filter) for plane in sources]
            convert = yuv_to_rgb if self._target.format.is_rgb else rgb_to_yuv
            sources = convert(scaled)
        for source, target in zip(sources, targets, strict=False):
            target[:] = resize(source, target.shape, self._filter)


def resize(plane: Array, shape: Sequence[int], name: str) -> Array:
    """One plane at another size, by the named filter."""
    height, width = shape
    if plane.shape == (height, width):
        return plane
    plane = np.ascontiguousarray(plane)
    if name in _OPENCV_FILTERS:
        return cv2.resize(plane, (width, height), interpolation=_OPENCV_FILTERS[name])
    # TensorFlow's bilinear filter samples at pixels' corners and not at their centres.
    matrix = np.array([[plane.shape[1] / width, 0, 0], [0, plane.shape[0] / height, 0]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(plane, matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def rgb_to_yuv(planes: Sequence[Array]) -> list[Array]:
    """Y, U and V from R, G and B. Full-range BT.601, as in JPEG."""
    y, v, u = cv2.split(cv2.cvtColor(np.dstack(planes), cv2.COLOR_RGB2YCrCb))
    return [y, u, v]


def yuv_to_rgb(planes: Sequence[Array]) -> list[Array]:
    """The inverse of `rgb_to_yuv`."""
    y, u, v = planes
    return list(cv2.split(cv2.cvtColor(np.dstack([y, v, u]), cv2.COLOR_YCrCb2RGB)))


def _checked(runtime: Runtime, desc: PicDesc, what: str, largest: tuple[int, int], writes: bool) -> DvppImage:
    rules, size = runtime.soc.dvpp, f"{desc.width}x{desc.height}"
    require(
        _SMALLEST[0] <= desc.width <= largest[0] and _SMALLEST[1] <= desc.height <= largest[1],
        f"{what} is {size}, outside {_SMALLEST[0]}x{_SMALLEST[1]} to {largest[0]}x{largest[1]}.",
    )
    require(
        desc.width_stride % rules.vpc_width_alignment == 0
        and rules.vpc_smallest_stride <= desc.width_stride <= _LARGEST_STRIDE,
        f"{what} has a width stride of {desc.width_stride}; {runtime.soc.name} needs a multiple of "
        f"{rules.vpc_width_alignment} from {rules.vpc_smallest_stride} to {_LARGEST_STRIDE}.",
    )
    require(desc.height_stride <= _LARGEST_STRIDE, f"{what} has a height stride above {_LARGEST_STRIDE}.")
    picture = image_of(runtime, desc, what, writes)
    down, across = picture.format.step
    if writes or rules.even_sizes:
        is_even = desc.width % across == 0 and desc.height % down == 0
        require(is_even, f"{what} is {size}, but {picture.format.name} needs even sizes.")
    return picture


def _checked_roi(roi: Roi | None, picture: DvppImage, what: str) -> Roi:
    if roi is None:
        return picture.whole
    named = f"the {what} region (left {roi.left}, right {roi.right}, top {roi.top}, bottom {roi.bottom})"
    require(
        (roi.left % 2, roi.top % 2, roi.right % 2, roi.bottom % 2) == (0, 0, 1, 1),
        f"{named} needs even left and top edges, and odd right and bottom edges.",
    )
    require(roi.width >= _SMALLEST[0] and roi.height >= _SMALLEST[1], f"{named} is smaller than 10x6.")
    require(
        min(roi.left, roi.top) >= 0 and roi.right < picture.width and roi.bottom < picture.height,
        f"{named} leaves the {picture.width}x{picture.height} picture.",
    )
    return Roi(roi.left, roi.right, roi.top, roi.bottom)
