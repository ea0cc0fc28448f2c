"""From an image file to the bytes that AIPP reads, through pyACL's DVPP calls."""

import io
from contextlib import ExitStack
from time import perf_counter

import numpy as np

from npubench.backends.ascend.client import AclCallError, AclDevice
from npubench.backends.ascend.dvpp.descriptors import PicDesc
from npubench.backends.ascend.dvpp.formats import BGR888, FORMATS, NV12, NV21, RGB888, YUV400, align_up
from npubench.backends.ascend.dvpp.jpeg import store
from npubench.backends.ascend.dvpp.vpc import resize, rgb_to_yuv, yuv_to_rgb
from npubench.backends.ascend.options import AscendOptions
from npubench.errors import InputError
from npubench.models.data.images import read_image
from npubench.models.graph import Array
from npubench.quant.targets.ascend.aipp import Aipp

_FIELDS = ("data", "size", "format", "width", "height", "width_stride", "height_stride")
_SMALLEST_STRIDE = 32
_BYTE = np.dtype(np.uint8)


class DvppPipeline:
    """One input's image preprocessing on a device.

    JPEGD, then VPC. The host does what DVPP cannot: other kinds of file, and removing the strides.
    """

    def __init__(self, device: AclDevice, name: str, aipp: Aipp, options: AscendOptions) -> None:
        self._name, self._aipp, self._resize = name, aipp, options.dvpp_resize
        self._device, rt, media = device, device.acl.rt, device.acl.media
        self._media = media
        self._stream = device.checked(rt.create_stream())
        device.on_close(rt.destroy_stream, self._stream)
        self._channel = media.dvpp_create_channel_desc()
        device.on_close(media.dvpp_destroy_channel_desc, self._channel)
        device.check(media.dvpp_create_channel(self._channel))
        device.on_close(media.dvpp_destroy_channel, self._channel)
        self._config = media.dvpp_create_resize_config()
        device.on_close(media.dvpp_destroy_resize_config, self._config)
        device.check(media.dvpp_set_resize_config_interpolation(self._config, options.dvpp_interpolation))
        swap = aipp.rbuv_swap if options.dvpp_swap is None else options.dvpp_swap
        colour = {"YUV420SP_U8": NV21 if swap else NV12, "YUV400_U8": YUV400}
        self._wanted = colour.get(aipp.input_format, BGR888 if swap else RGB888)
        self._format = self._wanted if self._wanted in options.soc.dvpp.vpc_output_formats else NV12

    def run(self, file: Array) -> tuple[Array, dict[str, float]]:
        """The bytes, and each stage's milliseconds."""
        if file.dtype != np.uint8 or file.ndim != 1:
            raise InputError(
                f"The AIPP file makes {self._name} take pictures, but the data for it is an array. Give "
                "JPEG files with --input, or leave out --aipp."
            )
        with ExitStack() as held:
            start = perf_counter()
            decoded = self._decode(held, file)
            stage = "JPEGD" if decoded else "host decode"
            decoded = decoded or self._decode_on_host(held, file)
            middle = perf_counter()
            stored = self._pack(self._scale(held, decoded))
        return stored, {stage: (middle - start) * 1e3, "VPC": (perf_counter() - middle) * 1e3}

    def _decode(self, held: ExitStack, file: Array) -> PicDesc | None:
        address = self._device.acl.util.numpy_to_ptr(file)
        size, refused = self._media.dvpp_jpeg_predict_dec_size(address, len(file), NV12)
        if refused:
            return None
        source = self._malloc(held, len(file))
        self._device.upload(source, len(file), file)
        desc = self._describe(held, PicDesc(self._malloc(held, size), size, NV12))
        self._device.check(
            self._media.dvpp_jpeg_decode_async(self._channel, source, len(file), desc, self._stream)
        )
        self._wait()
        return PicDesc(*(getattr(self._media, f"dvpp_get_pic_desc_{field}")(desc) for field in _FIELDS))

    def _decode_on_host(self, held: ExitStack, file: Array) -> PicDesc:
        image = read_image(io.BytesIO(file.data))
        picture, data = self._blank(held, NV12, align_up(image.width, 2), align_up(image.height, 2))
        planes = rgb_to_yuv([np.asarray(band) for band in image.convert("RGB").split()])
        store(planes, _planes(picture, data))
        self._device.upload(picture.data, picture.size, data)
        return picture

    def _scale(self, held: ExitStack, source: PicDesc) -> PicDesc:
        down, across = FORMATS[self._format].step
        height, width = align_up(self._aipp.source[0], down), align_up(self._aipp.source[1], across)
        target, black = self._blank(held, self._format, width, height)
        ends = self._describe(held, source), self._describe(held, target)
        start, regions = self._media.dvpp_vpc_resize_async, []
        try:
            if self._resize != "stretch":
                self._device.upload(target.data, target.size, black)
                like = target if self._resize == "crop" else source
                regions = [self._centred(held, source, like, 2), self._centred(held, target, like, 16)]
                start = self._media.dvpp_vpc_crop_resize_paste_async
            self._device.check(start(self._channel, *ends, *regions, self._config, self._stream))
        except AclCallError as error:
            raise InputError(
                f"DVPP cannot bring a {source.width}x{source.height} picture to {width}x{height}. {error}"
            ) from error
        self._wait()
        return target

    def _pack(self, picture: PicDesc) -> Array:
        height, width = self._aipp.source
        planes = _planes(picture, self._device.download(picture.data, [picture.size], _BYTE))
        wanted = FORMATS[self._wanted]
        if wanted.is_rgb and self._format == NV12:
            planes = yuv_to_rgb([resize(plane, planes[0].shape, "nearest") for plane in planes])
        stride = width * wanted.pixel_bytes
        stored = np.empty(wanted.buffer_bytes(stride, height), np.uint8)
        for plane, tight in zip(planes, wanted.planes(stored, stride, height), strict=False):
            tight[:] = plane[: tight.shape[0], : tight.shape[1]]
        if self._aipp.input_format == "XRGB8888_U8":
            stored = np.insert(stored.reshape(-1, 3), 0 if self._aipp.ax_swap else 3, 255, axis=1)
        return stored.reshape(self._aipp.stored_dims(1))

    def _wait(self) -> None:
        self._device.check(self._device.acl.rt.synchronize_stream(self._stream))

    def _malloc(self, held: ExitStack, size: int) -> int:
        address: int = self._device.checked(self._media.dvpp_malloc(size))
        held.callback(self._media.dvpp_free, address)
        return address

    def _blank(self, held: ExitStack, pixel_format: int, width: int, height: int) -> tuple[PicDesc, Array]:
        """A new picture on the device, and bytes that would make it black."""
        form = FORMATS[pixel_format]
        strides = max(align_up(width, 16), _SMALLEST_STRIDE) * form.pixel_bytes, align_up(height, 2)
        black = np.full(form.buffer_bytes(*strides), 128, np.uint8)
        black[: strides[0] * strides[1]] = 0
        address = self._malloc(held, len(black))
        return PicDesc(address, len(black), pixel_format, width, height, *strides), black

    def _describe(self, held: ExitStack, picture: PicDesc) -> int:
        desc: int = self._media.dvpp_create_pic_desc()
        held.callback(self._media.dvpp_destroy_pic_desc, desc)
        for field in _FIELDS:
            self._device.check(
                getattr(self._media, f"dvpp_set_pic_desc_{field}")(desc, getattr(picture, field))
            )
        return desc

    def _centred(self, held: ExitStack, outer: PicDesc, like: PicDesc, left_alignment: int) -> int:
        """The largest region of `outer` with the proportions of `like`, as near the centre as VPC allows."""
        zoom = min(outer.width / like.width, outer.height / like.height)
        width, height = (round(side * zoom) // 2 * 2 for side in (like.width, like.height))
        left = (outer.width - width) // 2 // left_alignment * left_alignment
        top = (outer.height - height) // 4 * 2
        roi: int = self._media.dvpp_create_roi_config(left, left + width - 1, top, top + height - 1)
        held.callback(self._media.dvpp_destroy_roi_config, roi)
        return roi


def _planes(picture: PicDesc, data: Array) -> list[Array]:
    return FORMATS[picture.format].planes(data, picture.width_stride, picture.height_stride)
