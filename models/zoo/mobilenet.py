"""MobileNetV2 and MobileNetV3-Large, with timm's module names."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from npubench.models.graph import Graph
from npubench.models.zoo.network import Network
from npubench.models.zoo.weights import Weights

Activation = Callable[[Network, str], str]


class _Block(NamedTuple):
    """`expanded` is 0 for a block with no expansion, and `squeezed` for one with no squeeze-excite."""

    kernel: int
    expanded: int
    channels: int
    stride: int = 1
    squeezed: int = 0


def _relu6(net: Network, x: str) -> str:
    return net.clip(x, 6)


def _hard_sigmoid(net: Network, x: str) -> str:
    return net.op("HardSigmoid", x, alpha=float(np.float32(1 / 6)))


def _hard_swish(net: Network, x: str) -> str:
    return net.op("Mul", x, _hard_sigmoid(net, x))


# Channels, number of blocks and stride of the stages after the first.
_V2_STAGES = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
_V2_EXPANSION = 6
_V3_STAGES: list[tuple[Activation, list[_Block]]] = [
    (Network.relu, [_Block(3, 0, 16)]),
    (Network.relu, [_Block(3, 64, 24, 2), _Block(3, 72, 24)]),
    (Network.relu, [_Block(5, 72, 40, 2, 24), *[_Block(5, 120, 40, 1, 32)] * 2]),
    (_hard_swish, [_Block(3, 240, 80, 2), _Block(3, 200, 80), *[_Block(3, 184, 80)] * 2]),
    (_hard_swish, [_Block(3, 480, 112, 1, 120), _Block(3, 672, 112, 1, 168)]),
    (_hard_swish, [_Block(5, 672, 160, 2, 168), *[_Block(5, 960, 160, 1, 240)] * 2]),
]


def mobilenetv2(weights: Weights) -> Graph:
    """Build MobileNetV2 (Sandler et al., 2018)."""
    net = Network(weights)
    x = _inverted_residual(net, _stem(net, 32, _relu6), "blocks.0.0", _Block(3, 0, 16), _relu6)
    for stage, (channels, depth, stride) in enumerate(_V2_STAGES, 1):
        for index in range(depth):
            block = _Block(3, net.channels[x] * _V2_EXPANSION, channels, 1 if index else stride)
            x = _inverted_residual(net, x, f"blocks.{stage}.{index}", block, _relu6)
    x = _relu6(net, net.conv(x, "conv_head", 1280, norm="bn2"))
    return net.finish(net.classify(net.op("GlobalAveragePool", x), "classifier", 1000))


def mobilenetv3(weights: Weights) -> Graph:
    """Build MobileNetV3 (Howard et al., 2019)."""
    net = Network(weights)
    x = _stem(net, 16, _hard_swish)
    for stage, (activation, blocks) in enumerate(_V3_STAGES):
        for index, block in enumerate(blocks):
            x = _inverted_residual(net, x, f"blocks.{stage}.{index}", block, activation)
    with net.scope("blocks.6.0"):
        x = _hard_swish(net, net.conv(x, "conv", 960, norm="bn1"))
    x = _hard_swish(net, net.conv(net.op("GlobalAveragePool", x), "conv_head", 1280))
    return net.finish(net.classify(x, "classifier", 1000))


def _stem(net: Network, channels: int, activation: Activation) -> str:
    image = net.input("input", (1, 3, 224, 224))
    return activation(net, net.conv(image, "conv_stem", channels, 3, stride=2, norm="bn1"))


def _inverted_residual(net: Network, x: str, name: str, block: _Block, activation: Activation) -> str:
    norms = iter(["bn1", "bn2", "bn3"])
    with net.scope(name):
        y = activation(net, net.conv(x, "conv_pw", block.expanded, norm=next(norms))) if block.expanded else x
        width = net.channels[y]
        y = net.conv(y, "conv_dw", width, block.kernel, stride=block.stride, groups=width, norm=next(norms))
        y = activation(net, y)
        if block.squeezed:
            with net.scope("se"):
                mean = net.op("ReduceMean", y, axes=[2, 3], keepdims=1)
                gate = net.conv(net.relu(net.conv(mean, "conv_reduce", block.squeezed)), "conv_expand", width)
                y = net.op("Mul", y, _hard_sigmoid(net, gate))
        y = net.conv(y, "conv_pwl" if block.expanded else "conv_pw", block.channels, norm=next(norms))
        return net.op("Add", y, x) if block.stride == 1 and net.channels[x] == block.channels else y
