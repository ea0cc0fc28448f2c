"""ResNet, as a classifier and as an encoder."""

from dataclasses import dataclass

from npubench.models.graph import Graph
from npubench.models.zoo.network import Network
from npubench.models.zoo.weights import Weights

# Untrained branches stay small beside the shortcut, or the sum would double in power with each block.
_BRANCH_GAIN = 0.25
_EXPANSION = 4


@dataclass(frozen=True)
class ResNet:
    """The sizes of a ResNet."""

    depths: tuple[int, ...]
    bottleneck: bool
    widths: tuple[int, ...] = (64, 128, 256, 512)


RESNET18 = ResNet((2, 2, 2, 2), bottleneck=False)
RESNET50 = ResNet((3, 4, 6, 3), bottleneck=True)


def resnet(design: ResNet, weights: Weights) -> Graph:
    """Build a ResNet classifier (He et al., 2016)."""
    net = Network(weights)
    features = resnet_features(net, net.input("input", (1, 3, 224, 224)), design)
    return net.finish(net.classify(net.op("GlobalAveragePool", features[-1]), "fc", 1000))


def resnet_features(net: Network, image: str, design: ResNet, dilate_last: bool = False) -> list[str]:
    """The stem's output and each stage's. With `dilate_last` the last stage keeps the size of the third."""
    features = [net.relu(net.conv(image, "conv1", design.widths[0], 7, stride=2, norm="bn1"))]
    x = net.op("MaxPool", features[0], kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for stage, (depth, width) in enumerate(zip(design.depths, design.widths, strict=True), 1):
        dilated = dilate_last and stage == len(design.depths)
        for index in range(depth):
            stride = 2 if index == 0 and stage > 1 and not dilated else 1
            with net.scope(f"layer{stage}.{index}"):
                x = _block(net, x, width, stride, 2 if dilated and index else 1, design.bottleneck)
        features.append(x)
    return features


def _block(net: Network, x: str, width: int, stride: int, dilation: int, bottleneck: bool) -> str:
    if bottleneck:
        y = net.relu(net.conv(x, "conv1", width, norm="bn1"))
        y = net.relu(net.conv(y, "conv2", width, 3, stride=stride, dilation=dilation, norm="bn2"))
        y = net.conv(y, "conv3", width * _EXPANSION, norm="bn3", gain=_BRANCH_GAIN)
    else:
        y = net.relu(net.conv(x, "conv1", width, 3, stride=stride, dilation=dilation, norm="bn1"))
        y = net.conv(y, "conv2", width, 3, dilation=dilation, norm="bn2", gain=_BRANCH_GAIN)
    if stride > 1 or net.channels[x] != net.channels[y]:
        x = net.conv(x, "downsample.0", net.channels[y], stride=stride, norm="downsample.1")
    return net.relu(net.op("Add", y, x))
