"""Untrained PyTorch models for the architectures that have a published timing."""

import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn

Builder = Callable[[], nn.Module]
#: Holds a clone of each repository that `_from_clone` names.
CLONES = Path(os.environ.get("CLONES", "clones"))


def _from_clone(folder: str, module: str):
    """The clones' modules share names such as `models`, so each import forgets the last."""
    for name, loaded in list(sys.modules.items()):
        if name.partition(".")[0] in ("blocks", "model", "models", "network", "utils") and loaded:
            del sys.modules[name]
    sys.path.insert(0, str(CLONES / folder))
    try:
        return importlib.import_module(module)
    finally:
        sys.path.pop(0)


def _swap(model: nn.Module, old: type, new: Builder) -> nn.Module:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, old):
                setattr(parent, name, new())
    return model


class _Calling(nn.Module):
    def __init__(self, model: nn.Module, call: Callable) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        return self.call(self.model, x)


def _ssd300() -> nn.Module:
    def heads(model, x):
        outputs = model.head(list(model.backbone(x).values()))
        return outputs["bbox_regression"], outputs["cls_logits"].softmax(-1)

    return _Calling(torchvision.models.detection.ssd300_vgg16(weights_backbone=None, num_classes=81), heads)


def _yolov7_repository(config: str) -> nn.Module:
    model = _from_clone("yolov7", "models.yolo").Model(str(CLONES / "yolov7/cfg" / config)).eval()
    model.model[-1].export = True
    return model


def _yolox_s() -> nn.Module:
    yolox = _from_clone("YOLOX", "yolox.models")
    model = yolox.YOLOX(yolox.YOLOPAFPN(0.33, 0.5), yolox.YOLOXHead(80, 0.5))
    model.head.decode_in_inference = False
    return model


def _yolov8(size: str) -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel(f"yolov8{size}.yaml", verbose=False).eval()
    model.model[-1].export, model.model[-1].format = True, "onnx"
    for module in model.modules():
        if hasattr(module, "forward_split"):
            module.forward = module.forward_split
    return model


def _efficientdet_d0() -> nn.Module:
    import effdet

    return effdet.create_model("efficientdet_d0", pretrained_backbone=False)


def _shufflenet_v2_plus() -> nn.Module:
    choices = [0, 0, 3, 1, 1, 1, 0, 0, 2, 0, 2, 1, 1, 0, 2, 0, 2, 1, 3, 2]
    network = _from_clone("ShuffleNet-Series/ShuffleNetV2+", "network")
    return network.ShuffleNetV2_Plus(architecture=choices, model_size="Small")


def _stargan() -> nn.Module:
    generator = _from_clone("stargan", "model").Generator(64, 5, 6)
    for module in generator.modules():
        if isinstance(module, nn.InstanceNorm2d):
            # The PyTorch of the published timing exported these as InstanceNormalization.
            module.track_running_stats, module.running_mean, module.running_var = False, None, None
    return generator


def _cyclegan() -> nn.Module:
    def conv(inputs, outputs, size):
        return nn.Conv2d(inputs, outputs, size, padding=size // 2, padding_mode="reflect")

    def normed(layer):
        return nn.Sequential(layer, nn.InstanceNorm2d(layer.out_channels), nn.ReLU())

    def block():
        body = nn.Sequential(normed(conv(256, 256, 3)), conv(256, 256, 3), nn.InstanceNorm2d(256))
        return _Calling(body, lambda body, x: x + body(x))

    return nn.Sequential(
        normed(conv(3, 64, 7)),
        *(normed(nn.Conv2d(width, 2 * width, 3, 2, 1)) for width in (64, 128)),
        *(block() for _ in range(9)),
        *(normed(nn.ConvTranspose2d(2 * width, width, 3, 2, 1, 1)) for width in (128, 64)),
        conv(64, 3, 7),
        nn.Tanh(),
    )


def _pix2pix() -> nn.Module:
    inner: list[nn.Module] = []
    for outer, width in [(512, 512)] * 4 + [(256, 512), (128, 256), (64, 128)]:
        down = [nn.LeakyReLU(0.2), nn.Conv2d(outer, width, 4, 2, 1)]
        down += [nn.BatchNorm2d(width)] if inner else []
        up = [nn.ReLU(), nn.ConvTranspose2d(width * (1 + len(inner)), outer, 4, 2, 1), nn.BatchNorm2d(outer)]
        inner = [_Calling(nn.Sequential(*down, *inner, *up), lambda body, x: torch.cat([x, body(x)], 1))]
    return nn.Sequential(
        nn.Conv2d(3, 64, 4, 2, 1), *inner, nn.ReLU(), nn.ConvTranspose2d(128, 3, 4, 2, 1), nn.Tanh()
    )


def _midas_small() -> nn.Module:
    blocks = _from_clone("MiDaS", "midas.blocks")
    encoder = timm.create_model("tf_efficientnet_lite3", exportable=True)
    encoder.act1 = nn.Identity()
    blocks._make_pretrained_efficientnet_lite3 = lambda *_, **__: blocks._make_efficientnet_backbone(encoder)
    return _from_clone("MiDaS", "midas.midas_net_custom").MidasNet_small(features=64)


def _ultra_fast_lane_v2() -> nn.Module:
    """The CULane model, with a ResNet-34."""
    trunk = list(torchvision.models.resnet34().children())[:-2]
    head = [nn.Flatten(), nn.LayerNorm(4000), nn.Linear(4000, 2048), nn.ReLU(), nn.Linear(2048, 91224)]
    return nn.Sequential(*trunk, nn.Conv2d(512, 8, 1), *head)


def _clip_text() -> nn.Module:
    blocks = [timm.models.vision_transformer.Block(512, 8, qkv_bias=True) for _ in range(12)]
    return nn.Sequential(*blocks, nn.LayerNorm(512))


def _timm(name: str, side: int = 224) -> tuple[Builder, list[tuple[int, ...]]]:
    return partial(timm.create_model, name, exportable=True), [(1, 3, side, side)]


def _vision(name: str, side: int = 224, **options):
    return partial(torchvision.models.get_model, name, **options), [(1, 3, side, side)]


def _image(builder: Builder, side: int):
    return builder, [(1, 3, side, side)]


_AS_IN_TORCHVISION = """
    alexnet convnext_tiny densenet121 mnasnet1_0 mobilenet_v3_small resnet18 resnet34 resnet50 resnet101
    resnet152 resnext101_32x8d squeezenet1_1 vgg16 vgg19 wide_resnet50_2 wide_resnet101_2
"""
_AS_IN_TIMM = """
    convmixer_1536_20 cspresnext50 dpn131 efficientnet_b0 hrnet_w18 regnety_016 resnest50d
    seresnext101_32x4d spnasnet_100 swin_tiny_patch4_window7_224 vit_base_patch16_224
    vit_small_patch16_224
"""

#: Each architecture's builder and input shapes, under its name in the table of timings.
ARCHITECTURES = {
    **{name: _vision(name) for name in _AS_IN_TORCHVISION.split()},
    **{name: _timm(name) for name in _AS_IN_TIMM.split()},
    "clip_image": _timm("vit_base_patch32_clip_224"),
    "clip_text": (_clip_text, [(1, 77, 512)]),
    "cyclegan": _image(_cyclegan, 256),
    "efficientdet_d0": _image(_efficientdet_d0, 512),
    "efficientnet_b1": _timm("efficientnet_b1", 240),
    "efficientnet_b3": _timm("efficientnet_b3", 300),
    "efficientnet_b5": _timm("efficientnet_b5", 456),
    "efficientnet_b7": _timm("efficientnet_b7", 600),
    "efficientnet_v2": _timm("efficientnetv2_rw_t", 288),
    "ghostnet_1.0": _timm("ghostnet_100"),
    "googlenet": _vision("googlenet", aux_logits=False, init_weights=False),
    "inception_resnet_v2": _timm("inception_resnet_v2", 299),
    "inception_v3": _timm("inception_v3", 299),
    "inception_v4": _timm("inception_v4", 299),
    "midas_v2": _image(_midas_small, 256),
    "mobilenet_v1": _timm("mobilenetv1_100"),
    "mobilenet_v3_large": _timm("mobilenetv3_large_100"),
    "pix2pix": _image(_pix2pix, 256),
    "pnasnet5large": _timm("pnasnet5large", 331),
    "regnet_x_1.6gf": _timm("regnetx_016"),
    # The source's folder is named Resnetvd, but its instructions export SE-ResNet-50.
    "resnet_vd": _timm("legacy_seresnet50"),
    "resnext50": _vision("resnext50_32x4d"),
    "shufflenet_v1": _image(
        lambda: _from_clone("ShuffleNet-Series/ShuffleNetV1", "network").ShuffleNetV1(
            model_size="1.0x", group=3
        ),
        224,
    ),
    "shufflenet_v2": _vision("shufflenet_v2_x1_0"),
    "shufflenet_v2_plus": _image(_shufflenet_v2_plus, 224),
    "ssd300": _image(_ssd300, 300),
    "stargan": (_stargan, [(1, 3, 128, 128), (1, 5)]),
    "u2net": _image(
        lambda: _Calling(_from_clone("U-2-Net", "model").U2NET(), lambda model, x: model(x)[0]), 320
    ),
    "ultra_fast_lane_v2": (_ultra_fast_lane_v2, [(1, 3, 320, 1600)]),
    "unet": _image(lambda: _from_clone("Pytorch-UNet", "unet").UNet(3, 1, bilinear=False), 572),
    "vovnet39": _timm("vovnet39a"),
    "xception": _timm("legacy_xception", 299),
    "yolov3": _image(
        lambda: _swap(_yolov7_repository("baseline/yolov3.yaml"), nn.SiLU, partial(nn.LeakyReLU, 0.1)), 416
    ),
    "yolov4": _image(lambda: _from_clone("pytorch-YOLOv4", "models").Yolov4(n_classes=80), 608),
    "yolov7x": _image(partial(_yolov7_repository, "deploy/yolov7x.yaml"), 640),
    **{f"yolov8{size}": _image(partial(_yolov8, size), 640) for size in "nsl"},
    "yolox_s": _image(_yolox_s, 640),
}
