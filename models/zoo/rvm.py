"""Robust Video Matting's design: an encoder, LR-ASPP, and a decoder with four ConvGRUs."""

from dataclasses import dataclass

import numpy as np

from npubench.models.graph import Graph
from npubench.models.zoo.network import Network
from npubench.models.zoo.resnet import RESNET50, ResNet, resnet_features
from npubench.models.zoo.weights import Weights

# Untrained gates and outputs stay out of saturation, where they would hide every error.
_GATE_GAIN = 0.4
_PROJECTION_GAIN = 0.25


@dataclass(frozen=True)
class Rvm:
    """The sizes of a Robust Video Matting network.

    `decoder` holds the channels at full size and at 1/2, 1/4, 1/8 and 1/16 of it.
    """

    size: int
    encoder: ResNet
    decoder: tuple[int, int, int, int, int]


RVM_RESNET50 = Rvm(512, RESNET50, (16, 32, 64, 128, 256))
RVM_SMALL = Rvm(128, ResNet((1, 1, 1, 1), bottleneck=False, widths=(16, 24, 40, 56)), (8, 16, 24, 32, 48))


def rvm(design: Rvm, weights: Weights) -> Graph:
    """Build Robust Video Matting (Lin et al., 2022).

    Frame `in0` and states `in1`..`in4` give foreground `out0`, alpha `out1` and states `out2`..`out5`.
    """
    net = Network(weights)
    pyramid = [net.input("in0", (1, 3, design.size, design.size))]
    for level in range(1, 5):
        net.input(f"in{level}", (1, design.decoder[level] // 2, design.size >> level, design.size >> level))
    with net.scope("backbone"):
        features = resnet_features(net, pyramid[0], design.encoder, dilate_last=True)
    with net.scope("aspp"):
        gate = net.op("GlobalAveragePool", features[-1])
        gate = net.op("Sigmoid", net.conv(gate, "gate", design.decoder[4], bias=False, gain=_GATE_GAIN))
        x = net.op("Mul", net.relu(net.conv(features[-1], "conv", design.decoder[4])), gate)
    with net.scope("pyramid"):
        for _ in range(3):
            pyramid.append(
                net.op("AveragePool", pyramid[-1], ceil_mode=1, kernel_shape=[2, 2], strides=[2, 2])
            )
    for level in (4, 3, 2, 1):
        with net.scope(f"decode{level}"):
            if level < 4:
                x = net.concat(_upsample(net, x), features[level - 1], pyramid[level])
                x = net.relu(net.conv(x, "conv", design.decoder[level], 3))
            passed, remembered = net.split(x, design.decoder[level] // 2)
            x = net.concat(passed, _conv_gru(net, remembered, f"in{level}", f"out{level + 1}"))
    with net.scope("decode0"):
        x = net.concat(_upsample(net, x), pyramid[0])
        for name in ("conv1", "conv2"):
            x = net.relu(net.conv(x, name, design.decoder[0], 3))
    with net.scope("project"):
        residual, alpha = net.split(net.conv(x, "conv", 4, gain=_PROJECTION_GAIN), 3)
        net.clip(net.op("Add", residual, pyramid[0]), 1, output="out0")
        net.clip(alpha, 1, output="out1")
    return net.finish(*(f"out{index}" for index in range(6)))


def _upsample(net: Network, x: str) -> str:
    scales = np.array([1, 1, 2, 2], np.float32)
    return net.op("Resize", x, "", scales, mode="linear", coordinate_transformation_mode="half_pixel")


def _conv_gru(net: Network, x: str, state: str, next_state: str) -> str:
    channels = net.channels[state]
    gates = net.op("Sigmoid", net.conv(net.concat(x, state), "gates", 2 * channels, 3, gain=_GATE_GAIN))
    reset, update = net.split(gates, channels)
    candidate = net.concat(x, net.op("Mul", reset, state))
    candidate = net.op("Tanh", net.conv(candidate, "candidate", channels, 3, gain=_GATE_GAIN))
    kept = net.op("Mul", net.op("Sub", np.float32(1), update), state)
    return net.op("Add", kept, net.op("Mul", update, candidate), output=next_state)
