"""StarGAN's generator."""

import numpy as np

from npubench.models.graph import Graph
from npubench.models.zoo.network import Network
from npubench.models.zoo.weights import Weights

_SIZE = 128
_ATTRIBUTES = 5
# An untrained Tanh stays out of saturation, where it would hide every error.
_OUTPUT_GAIN = 0.5


def stargan(weights: Weights) -> Graph:
    """Build StarGAN's generator (Choi et al., 2018).

    `image` in -1..1 and `attributes` (black, blond and brown hair, male, young) give `output` in -1..1.
    """
    net = Network(weights)
    image = net.input("image", (1, 3, _SIZE, _SIZE))
    planes = net.op("Reshape", net.input("attributes", (1, _ATTRIBUTES)), np.array([1, _ATTRIBUTES, 1, 1]))
    x = net.concat(image, net.op("Tile", planes, np.array([1, 1, _SIZE, _SIZE])))
    for name, channels, kernel, stride in [("stem", 64, 7, 1), ("down1", 128, 4, 2), ("down2", 256, 4, 2)]:
        with net.scope(name):
            x = net.relu(_norm(net, net.conv(x, "conv", channels, kernel, stride=stride, bias=False), "norm"))
    for index in range(6):
        with net.scope(f"block{index}"):
            y = net.relu(_norm(net, net.conv(x, "conv1", 256, 3, bias=False), "norm1"))
            x = net.op("Add", x, _norm(net, net.conv(y, "conv2", 256, 3, bias=False), "norm2"))
    for name, channels in [("up1", 128), ("up2", 64)]:
        with net.scope(name):
            x = net.relu(_norm(net, _upsample(net, x, channels), "norm"))
    x = net.conv(x, "head", 3, 7, bias=False, gain=_OUTPUT_GAIN)
    return net.finish(net.op("Tanh", x, output="output"))


def _upsample(net: Network, x: str, channels: int) -> str:
    kernel, _ = net.weights.linear(net.path("conv"), (net.channels[x], channels, 4, 4), None, 1.0)
    return net.op(
        "ConvTranspose", x, kernel, channels=channels, kernel_shape=[4, 4], pads=[1] * 4, strides=[2, 2]
    )


def _norm(net: Network, x: str, name: str) -> str:
    spread, shift = net.weights.linear(net.path(name), (net.channels[x],), None, 0.1)
    return net.op("InstanceNormalization", x, 1 + spread, shift, epsilon=1e-5)
