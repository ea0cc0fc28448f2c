"""StarGAN on Ascend, from a JPEG to a picture: DVPP decodes and resizes, and AIPP normalises.

bench atc --model=stargan.onnx --framework=5 --output=stargan --soc_version=Ascend310 \\
    --insert_op_conf=examples/stargan_nv12.cfg
bench exec --strict examples/stargan.py stargan.om face.jpg out.png --attributes blond young
"""

import argparse
from contextlib import ExitStack

import acl
import numpy as np
from acl_helpers import Model, check, checked, open_device, open_stream, upload
from PIL import Image

ATTRIBUTES = ["black", "blond", "brown", "male", "young"]
NV12 = 1


def dvpp_malloc(stack, size):
    address = checked(acl.media.dvpp_malloc(size))
    stack.callback(acl.media.dvpp_free, address)
    return address


def new_picture(stack, size):
    picture = acl.media.dvpp_create_pic_desc()
    stack.callback(acl.media.dvpp_destroy_pic_desc, picture)
    check(acl.media.dvpp_set_pic_desc_data(picture, dvpp_malloc(stack, size)))
    check(acl.media.dvpp_set_pic_desc_size(picture, size))
    check(acl.media.dvpp_set_pic_desc_format(picture, NV12))
    return picture


def region(stack, left, top, width, height):
    """VPC wants even left and top edges, and odd right and bottom ones."""
    roi = acl.media.dvpp_create_roi_config(left, left + width // 2 * 2 - 1, top, top + height // 2 * 2 - 1)
    stack.callback(acl.media.dvpp_destroy_roi_config, roi)
    return roi


def decode(stack, channel, stream, path):
    jpeg = np.fromfile(path, np.uint8)
    size = checked(acl.media.dvpp_jpeg_predict_dec_size(acl.util.numpy_to_ptr(jpeg), jpeg.size, NV12))
    source, picture = dvpp_malloc(stack, jpeg.size), new_picture(stack, size)
    upload(source, jpeg)
    check(acl.media.dvpp_jpeg_decode_async(channel, source, jpeg.size, picture, stream))
    check(acl.rt.synchronize_stream(stream))
    return picture


def fit(stack, channel, stream, source, width, height):
    """Paste the whole picture on black, keeping its proportions. Returns the buffer as (address, size)."""
    black = np.repeat(np.uint8([0, 0, 128]), width * height // 2)
    target = new_picture(stack, black.size)
    address = acl.media.dvpp_get_pic_desc_data(target)
    upload(address, black)
    check(acl.media.dvpp_set_pic_desc_width(target, width))
    check(acl.media.dvpp_set_pic_desc_height(target, height))
    check(acl.media.dvpp_set_pic_desc_width_stride(target, width))
    check(acl.media.dvpp_set_pic_desc_height_stride(target, height))
    size = acl.media.dvpp_get_pic_desc_width(source), acl.media.dvpp_get_pic_desc_height(source)
    zoom = min(width / size[0], height / size[1])
    inner = round(size[0] * zoom), round(size[1] * zoom)
    crop = region(stack, 0, 0, *size)
    paste = region(stack, (width - inner[0]) // 32 * 16, (height - inner[1]) // 4 * 2, *inner)
    check(acl.media.dvpp_vpc_crop_and_paste_async(channel, source, target, crop, paste, stream))
    check(acl.rt.synchronize_stream(stream))
    return address, black.size


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("jpeg")
    parser.add_argument("output")
    parser.add_argument("--attributes", nargs="*", choices=ATTRIBUTES, default=["blond", "young"])
    arguments = parser.parse_args()
    with ExitStack() as stack:
        open_device(stack)
        stream = open_stream(stack)
        model = Model(stack, arguments.model)
        channel = acl.media.dvpp_create_channel_desc()
        stack.callback(acl.media.dvpp_destroy_channel_desc, channel)
        check(acl.media.dvpp_create_channel(channel))
        stack.callback(acl.media.dvpp_destroy_channel, channel)

        # With AIPP the input is NHWC, while the output stays NCHW.
        _, height, width, _ = model.input_dims(0)
        image = fit(stack, channel, stream, decode(stack, channel, stream, arguments.jpeg), width, height)
        attributes = model.new_input(1)
        upload(attributes[0], np.float32([name in arguments.attributes for name in ATTRIBUTES]))
        check(acl.mdl.execute(model.id, model.dataset([image, attributes]), model.dataset([model.output])))
        pixels = (model.result()[0].transpose(1, 2, 0) + 1) * 127.5
    Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)).save(arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
