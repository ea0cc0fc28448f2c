"""A deep, healthy network, and the faults that can be planted in it."""

import numpy as np

from npubench.models.builder import GraphBuilder

from support.graphs import save

CHANNELS = 8
CULPRIT = "culprit"


class Network:
    """Each block keeps its input's size, so no layer of a healthy network stands out."""

    def __init__(self, seed, side=16):
        self.random, self.builder = np.random.default_rng(seed), GraphBuilder()
        self.shape = (1, CHANNELS, side, side)
        self.input = self.builder.input("x", self.shape)

    def rotation(self):
        return np.linalg.qr(self.random.normal(size=(CHANNELS, CHANNELS)))[0]

    def conv(self, x, weight, bias=0, name=None):
        weight = np.asarray(weight, np.float32)[..., None, None]
        return self.builder.add("Conv", x, weight, np.full(len(weight), bias, np.float32), name=name)

    def healthy(self, x, blocks):
        for index in range(blocks):
            mixed = self.conv(x, self.rotation())
            if index % 3 == 1:
                mixed = self.builder.add(
                    "Add", x, self.builder.add("Relu", self.conv(mixed, 0.2 * self.rotation()))
                )
            x = mixed
        return x

    def write(self, x, folder, samples=6):
        """The model's file and its data's."""
        self.builder.graph.nodes[-1].outputs = ["y"]
        np.save(folder / "data.npy", self.random.normal(size=(samples, *self.shape[1:])).astype(np.float32))
        return save(self.builder.finish(["y"]), folder / "model.onnx"), folder / "data.npy"


def channel_ranges(net, x):
    gains = np.where(np.arange(CHANNELS) < 2, 60.0, 1.0)
    stretched = net.builder.add("Relu", net.conv(x, gains[:, None] * net.rotation(), 0.5 * gains, CULPRIT))
    # A depthwise layer has a scale for each channel, so undoing the gains costs it nothing.
    undo = (1 / gains).astype(np.float32).reshape(-1, 1, 1, 1)
    return net.builder.add("Conv", stretched, undo, group=CHANNELS)


def outliers(net, x):
    spikes = np.ones(net.shape, np.float32)
    spikes[0, :, 3, 5] = 150
    spiked = net.builder.add("Mul", x, spikes, name=CULPRIT)
    return net.builder.add("Tanh", spiked)


def unlike_ranges(net, x):
    large, small = net.conv(x, 60 * net.rotation()[:4]), net.conv(x, net.rotation()[:4])
    joined = net.builder.add("Concat", large, small, axis=1, name=CULPRIT)
    undo = np.repeat(np.float32([1 / 60, 1]), 4).reshape(-1, 1, 1, 1)
    return net.builder.add("Conv", joined, undo, group=CHANNELS)


def per_2_channel(net, x):
    """Channel 0 is all but dead. Of each other pair, one has large weights on two inputs that cancel."""
    twin = np.eye(CHANNELS)
    twin[1] = twin[0]
    weight = net.rotation()
    weight[2::2, 0] += 30
    weight[2::2, 1] -= 30
    weight[2::2, 2:] = 0
    weight[0] *= 1e-6
    return net.conv(net.conv(x, twin), weight, name=CULPRIT)


def coarse_norm(net, x):
    ones = np.ones(CHANNELS, np.float32)
    return net.builder.add("InstanceNormalization", x, ones, 0 * ones, name=CULPRIT)


def inner_softmax(net, x):
    return net.conv(net.builder.add("Softmax", x, axis=1, name=CULPRIT), 8 * net.rotation())


def fp16_overflow(net, x):
    large = net.conv(x, 200 * net.rotation())
    root = net.builder.add("Sqrt", net.builder.add("Mul", large, large, name=CULPRIT))
    return net.conv(root, net.rotation() / 200)


def planted(fault, folder, seed=0, blocks=8, side=16):
    """The files of a network with `fault` somewhere in its middle."""
    net = Network(seed, side)
    before = int(net.random.integers(1, blocks))
    return net.write(net.healthy(fault(net, net.healthy(net.input, before)), blocks - before), folder)
