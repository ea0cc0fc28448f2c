"""Small networks whose work is easy to count."""

import numpy as np

from npubench.models.builder import GraphBuilder
from npubench.models.serde import infer_specs


def ones(*shape):
    return np.ones(shape, np.float32)


def conv(net, x, channels, filters, size=3, name=None, **attributes):
    weight = ones(filters, channels // attributes.get("group", 1), size, size) / channels
    return net.add("Conv", x, weight, name=name, pads=[size // 2] * 4, **attributes)


def network(body, shape=(1, 32, 16, 16), opset=17):
    net = GraphBuilder(opset)
    return infer_specs(net.finish([body(net, net.input("x", shape))]))


def chain(channels=64, side=32, depth=3, batch=1):
    """Convolutions named conv0, conv1 and so on, each with a Relu."""

    def body(net, x):
        for index in range(depth):
            x = net.add("Relu", conv(net, x, channels, channels, name=f"conv{index}"))
        return x

    return network(body, (batch, channels, side, side))
