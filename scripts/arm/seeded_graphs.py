"""Seeded random ncnn models, which together hold every kind of layer that works in fp16 on Arm."""

from collections.abc import Callable
from math import prod
from pathlib import Path

import numpy as np

from npubench.backends.ncnn.arm_session import HostLayer
from npubench.backends.ncnn.binding import PARAM, WEIGHTS, Binding, BlobPort
from npubench.models.graph import Tensors
from npubench.quant.targets.ncnn.param import NcnnLayer, format_layers
from npubench.quant.targets.ncnn.weights import Weight, write_weights

# Each packing, on both sides of each width at which ncnn changes kernels.
CHANNELS = (1, 2, 3, 4, 6, 8, 8, 12, 15, 16, 16, 20, 24, 32, 35, 48, 64, 88, 136)
_FEWEST_OUTPUT_VALUES, _MOST_SAMPLES = 1000, 32


class Chain:
    """A model that grows at its end, `blob`. Layers run as they are added, which gives their shapes."""

    def __init__(self, seed: int, rank: int, scale: float) -> None:
        self.random, self.layers, self.weights = np.random.default_rng(seed), [], []
        channels, sizes = self.pick(*CHANNELS), self.random.integers(3, 19, 2).tolist()
        shape = {1: [channels * sizes[0]], 2: [sizes[0], channels * self.pick(1, 3)], 3: [channels, *sizes]}[
            rank
        ]
        self._scale, self._offset = scale, self.pick(0, 0, 1)
        self.blob, self.values = "in0", {"in0": self.sample([1, *shape])}
        self.layers.append(NcnnLayer("Input", "in0", [], ["in0"], {}))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values[self.blob].shape[1:]

    def sample(self, shape):
        return (self.random.normal(self._offset, 1, shape) * self._scale).astype(np.float32)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def matrix(self, size: int, fan_in: int) -> Weight:
        return Weight((self.random.normal(size=size) / np.sqrt(fan_in)).astype(np.float16), True)

    def vector(self, size: int, mean: float = 0) -> Weight:
        return Weight(self.random.normal(mean, 0.2, size).astype(np.float32), False)

    def add(self, kind: str, settings=None, weights=(), bottoms=None, tops: int = 1) -> list[str]:
        name = f"{kind}_{len(self.layers)}"
        texts = {str(key): str(value) for key, value in (settings or {}).items()}
        names = [f"{name}_{index}" for index in range(tops)]
        layer = NcnnLayer(kind, name, [self.blob] if bottoms is None else bottoms, names, texts)
        results = HostLayer(layer, weights, 1)([self.values[blob] for blob in layer.bottoms])
        self.values.update(zip(names, results, strict=True))
        self.layers.append(layer)
        self.weights += weights
        self.blob = names[0]
        return names

    def constant(self, *shape: int, mean: float = 0) -> str:
        """A blob beside the chain."""
        end, values = self.blob, Weight(self.random.normal(mean, 0.5, prod(shape)).astype(np.float32), False)
        [blob] = self.add("MemoryData", _sizes(shape), [values], [])
        self.blob = end
        return blob

    def fork(self) -> str:
        return self.add("Split", tops=2)[1]

    def to_rank(self, rank: int) -> None:
        shape = self.shape
        if rank == 1 != len(shape):
            self.add("Flatten")
        elif rank == 2 and len(shape) == 3:
            self.add("Reshape", _sizes([shape[0], shape[1] * shape[2]]))
            self.add("Permute", {0: 1})
        elif rank > len(shape):
            rows = next(size for size in (4, 3, 2, 1) if shape[-1] % size == 0)
            self.add("Reshape", _sizes([*shape[:-1], rows, shape[-1] // rows]))
            self.to_rank(rank)

    def save(self, folder: Path) -> list[Tensors]:
        """Write the model, and give enough samples for its error to be measured."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / PARAM).write_text(format_layers(self.layers))
        (folder / WEIGHTS).write_bytes(write_weights(self.weights))
        first, last = (
            BlobPort(name=blob, blob=blob, shape=self.values[blob].shape, dtype="float32", batch_axis=0)
            for blob in ("in0", self.blob)
        )
        Binding(inputs=[first], outputs=[last], aliases={}).save(folder)
        count = min(_MOST_SAMPLES, -(-_FEWEST_OUTPUT_VALUES // prod(last.shape)))
        return [{"in0": self.sample(first.shape)} for _ in range(count)]


def _sizes(shape) -> dict[int, int]:
    return dict(enumerate(reversed(shape)))


def _fused(net: Chain) -> dict:
    kind = net.pick(0, 0, 0, 1, 2, 3, 4, 5, 6)
    return {9: kind} | {2: {-23310: "1,0.1"}, 3: {-23310: "2,0.0,6.0"}, 6: {-23310: "2,0.166667,0.5"}}.get(
        kind, {}
    )


def convolution(net: Chain, kind: str = "Convolution", windows=None, depthwise: bool = False) -> None:
    inputs = net.shape[0]
    size, stride, dilation = net.pick(
        *windows or [(1, 1, 1), (1, 2, 1), (3, 1, 2), (2, 2, 1), (4, 2, 1), (7, 1, 1)]
    )
    groups = inputs if depthwise else 1
    if "DepthWise" in kind and not depthwise:
        groups = net.pick(*(count for count in (1, 2, 3, 4, inputs) if inputs % count == 0))
    outputs = inputs if depthwise else groups * net.pick(*CHANNELS[: 8 if groups > 1 else None])
    fan_in = inputs // groups * size ** (1 if kind.endswith("1D") else 2)
    pad = net.pick(0, (size - 1) // 2) if kind.startswith("Deconv") else net.pick(size * dilation // 2, -233)
    settings = {0: outputs, 1: size, 2: dilation, 3: stride, 4: pad, 5: 1, 6: outputs * fan_in, 7: groups}
    net.add(kind, settings | _fused(net), [net.matrix(outputs * fan_in, fan_in), net.vector(outputs)])


def dynamic_convolution(net: Chain) -> None:
    outputs, inputs, end = net.pick(*CHANNELS[:12]), net.shape[0], net.blob
    net.blob = net.constant(outputs, inputs, 9)
    [weights] = net.add("Reshape", {0: 3, 1: 3, 11: inputs, 2: outputs})
    net.add("Convolution", {4: 1, 19: 1}, bottoms=[end, weights])


def inner_product(net: Chain) -> None:
    inputs, outputs = net.shape[-1] if len(net.shape) == 2 else prod(net.shape), net.pick(*CHANNELS)
    weights = [net.matrix(inputs * outputs, inputs), net.vector(outputs)]
    net.add("InnerProduct", {0: outputs, 1: 1, 2: inputs * outputs} | _fused(net), weights)


def gemm(net: Chain) -> None:
    flips, outputs = net.pick(0, 0, 1), net.pick(*CHANNELS)
    inputs = net.shape[1 - flips]
    settings = {0: net.pick(1.0, 0.3), 2: flips, 3: net.pick(0, 1), 5: 1, 6: 1, 8: outputs, 9: inputs, 10: 4}
    net.add(
        "Gemm",
        settings | {14: net.pick(0, 1)},
        [net.matrix(inputs * outputs, inputs), net.matrix(outputs, 9)],
    )


def matmul(net: Chain) -> None:
    flips, outer = net.pick(0, 1), net.shape[: net.pick(0, len(net.shape) // 3)]
    other = net.constant(*outer, *(net.shape[-1], net.pick(*CHANNELS[:14]))[:: -1 if flips else 1])
    net.add("MatMul", {0: flips}, bottoms=[net.blob, other])


def multi_head_attention(net: Chain) -> None:
    (tokens, inputs), heads, masked = net.shape, net.pick(1, 2, 3), net.pick(0, 1)
    width = heads * net.pick(4, 8, 10, 32)
    sizes = [(inputs, width)] * 3 + [(width, inputs)]
    weights = [each for a, b in sizes for each in (net.matrix(a * b, a), net.vector(b))]
    settings = {0: width, 1: heads, 2: width * inputs, 3: inputs, 4: inputs, 5: masked}
    net.add(
        "MultiHeadAttention",
        settings,
        weights,
        [net.blob, *[net.constant(tokens, tokens) for _ in range(masked)]],
    )


def attention(net: Chain) -> None:
    masked, tokens = net.pick(0, 1), net.shape[1]
    sources = net.add("Split", tops=3)
    net.add("SDPA", {5: masked}, bottoms=[*sources, *[net.constant(tokens, tokens) for _ in range(masked)]])


def rotary_embedding(net: Chain) -> None:
    net.add("Padding", {3: net.shape[2] % 2})
    tables = [net.constant(net.shape[1], net.shape[2] // 2) for _ in range(2)]
    net.add("RotaryEmbed", {0: net.pick(0, 1)}, bottoms=[net.blob, *tables])


def recurrent(net: Chain, kind: str, gates: int, biases: int) -> None:
    inputs, units, direction = net.shape[1], net.pick(*CHANNELS[2:14]), net.pick(0, 1, 2)
    count = units * (2 if direction == 2 else 1)
    weights = [net.matrix(count * gates * inputs, inputs), net.matrix(count * biases, 9)]
    weights.append(net.matrix(count * gates * units, 2 * units))
    states = [net.constant(count // units, units) for _ in range(net.pick(0, 2 if kind == "LSTM" else 1))]
    net.add(kind, {0: units, 1: count * gates * inputs, 2: direction}, weights, [net.blob, *states])


def binary_op(net: Chain) -> None:
    operation, shape = net.pick(0, 1, 2, 3, 4, 5, 7, 10, 14), net.shape
    if net.pick(0, 1, 1):
        other = net.constant(*net.pick(shape, shape[:1], (*shape[:-1], 1)), mean=3)
        net.add(
            "BinaryOp", {0: operation}, bottoms=[net.blob, other][:: 1 if operation == 3 else net.pick(1, -1)]
        )
    else:
        net.add("BinaryOp", {0: operation, 1: 1, 2: 1.2345})


def unary_op(net: Chain) -> None:
    operation = net.pick(0, 1, 4, 5, 6, 7, 8, 9, 10, 14, 15, 16, 17, 21, 22, 23, 24, 27)
    if operation in (5, 6, 8, 15, 17, 27):
        net.add("UnaryOp", {0: 0})
        net.add("BinaryOp", {1: 1, 2: 0.1})
    net.add("UnaryOp", {0: operation})


def merge(net: Chain, kind: str, settings: dict) -> None:
    """Two branches that meet again."""
    skip = net.fork()
    net.add(net.pick("Swish", "TanH", "AbsVal"))
    net.add(kind, settings, bottoms=[net.blob, skip])


def pooling(net: Chain, kind: int) -> None:
    size, mode = net.pick(2, 3, 5), net.pick(0, 1, 2, 3)
    net.add(
        "Pooling",
        {0: kind, 1: size, 2: net.pick(1, 2), 3: size // 2 * (mode < 2), 5: mode, 6: net.pick(0, 1)},
    )


def interp(net: Chain, kind: int) -> None:
    net.add("Padding", {1: max(0, 4 - net.shape[1]), 3: max(0, 4 - net.shape[2]), 4: 1})
    net.add("Interp", {0: kind, 3: net.pick(5, 16, 23), 4: net.pick(6, 16, 27), 6: net.pick(0, 1)})


def normalization(net: Chain, kind: str, size: int, settings: dict) -> None:
    means = {"BatchNorm": (1, 0, 2, 0), "RMSNorm": (1,)}.get(kind, (1, 0))
    net.add(kind, settings, [net.vector(size, mean) for mean in means])


def rms_by_parts(net: Chain) -> None:
    """As PyTorch exports it, with a square that can overflow."""
    skip = net.fork()
    net.add("UnaryOp", {0: 4})
    net.add("Reduction", {0: 3, 1: 0, -23303: "1,0", 4: 1, 5: 1})
    net.add("BinaryOp", {1: 1, 2: 0.001})
    net.add("UnaryOp", {0: 5})
    net.add("BinaryOp", {0: 3}, bottoms=[skip, net.blob])


def rearrangement(net: Chain) -> None:
    net.add("Padding", {0: 1, 3: 2, 4: net.pick(0, 1), 5: 0.3})
    net.add("Concat", bottoms=net.add("Split", tops=4))
    net.add("ShuffleChannel", {0: 2})
    net.add("PixelShuffle", {0: 2})
    net.add("Crop", {-23309: "1,1", -23310: "1,-1", -23311: "1,2"})
    net.add("Concat", {0: 1}, bottoms=net.add("Slice", {-23300: "2,-233,-233", 1: 1}, tops=2)[::-1])


_PLAIN = (
    "ELU",
    "Erf",
    "HardSigmoid",
    "HardSwish",
    "Mish",
    "Noop",
    "SELU",
    "Sigmoid",
    "Swish",
    "TanH",
    "Softplus",
)
_ASSEMBLY = [(3, 1, 1), (3, 2, 1), (3, 2, 1), (5, 1, 1), (5, 2, 1), (7, 2, 1)]
_ANY = (1, 2, 3)
#: Each kind of step, with the ranks that it takes.
KINDS: dict[str, tuple[tuple[int, ...], Callable[[Chain], object]]] = {
    "convolution": ((3,), convolution),
    "winograd": ((3,), lambda net: convolution(net, windows=[(3, 1, 1)])),
    "direct convolution": ((3,), lambda net: convolution(net, windows=_ASSEMBLY)),
    "depthwise": ((3,), lambda net: convolution(net, "ConvolutionDepthWise", [*_ASSEMBLY, (3, 1, 2)], True)),
    "grouped": ((3,), lambda net: convolution(net, "ConvolutionDepthWise", _ASSEMBLY)),
    "deconvolution": ((3,), lambda net: convolution(net, "Deconvolution")),
    "depthwise deconvolution": (
        (3,),
        lambda net: convolution(net, "DeconvolutionDepthWise", None, net.pick(0, 1)),
    ),
    "convolution 1d": ((2,), lambda net: convolution(net, "Convolution1D")),
    "dynamic convolution": ((3,), dynamic_convolution),
    "inner product": (_ANY, inner_product),
    "gemm": ((2,), gemm),
    "matmul": (_ANY, matmul),
    "multi-head attention": ((2,), multi_head_attention),
    "attention": ((3,), attention),
    "rotary embedding": ((3,), rotary_embedding),
    "rnn": ((2,), lambda net: recurrent(net, "RNN", 1, 1)),
    "gru": ((2,), lambda net: recurrent(net, "GRU", 3, 4)),
    "lstm": ((2,), lambda net: recurrent(net, "LSTM", 4, 4)),
    "softmax": (_ANY, lambda net: net.add("Softmax", {0: net.pick(*range(len(net.shape))), 1: 1})),
    "batch norm": (
        _ANY,
        lambda net: normalization(net, "BatchNorm", net.shape[0], {0: net.shape[0], 1: 1e-3}),
    ),
    "instance norm": ((3,), lambda net: normalization(net, "InstanceNorm", net.shape[0], {0: net.shape[0]})),
    "group norm": ((3,), lambda net: normalization(net, "GroupNorm", net.shape[0], {1: net.shape[0]})),
    "layer norm": (
        (1, 2),
        lambda net: normalization(net, net.pick("LayerNorm", "RMSNorm"), net.shape[-1], {0: net.shape[-1]}),
    ),
    "rms by parts": ((3,), rms_by_parts),
    "activation": (_ANY, lambda net: net.add(net.pick(*_PLAIN))),
    "gelu": (_ANY, lambda net: net.add("GELU", {0: net.pick(0, 1)})),
    "rectifier": (
        _ANY,
        lambda net: net.add(*net.pick(("ReLU", {}), ("ReLU", {0: 0.1}), ("Clip", {0: -0.3, 1: 2.1}))),
    ),
    "prelu": (_ANY, lambda net: net.add("PReLU", {0: net.shape[0]}, [net.vector(net.shape[0], 0.2)])),
    "unary op": (_ANY, unary_op),
    "binary op": (_ANY, binary_op),
    "eltwise": (
        _ANY,
        lambda net: merge(net, "Eltwise", {0: net.pick(0, 1, 2)} | net.pick({}, {-23301: "2,0.3,1.1"})),
    ),
    "max pooling": ((3,), lambda net: pooling(net, 0)),
    "average pooling": ((3,), lambda net: pooling(net, 1)),
    "global pooling": ((3,), lambda net: net.add("Pooling", {0: 1} | net.pick({4: 1}, {7: 1, 8: 2}))),
    "nearest": ((3,), lambda net: interp(net, 1)),
    "bilinear": ((3,), lambda net: interp(net, 2)),
    "bicubic": ((3,), lambda net: interp(net, 3)),
    "rearrangement": ((3,), rearrangement),
}


def seeded_graph(seed: int, most_steps: int = 6) -> Chain:
    """Each kind in turn starts a graph. Every seventh has inputs so large that fp16 may overflow."""
    names = list(KINDS)
    ranks, first = KINDS[names[seed % len(names)]]
    net = Chain(seed, ranks[seed // len(names) % len(ranks)], 300 if seed % 7 == 6 else 1)
    first(net)
    for _ in range(net.random.integers(most_steps)):
        # The board is slow, and a model that is not finite in float32 has no error to measure.
        if prod(net.shape) > 8000 or not np.abs(net.values[net.blob]).max() < 1e4:
            break
        ranks, step = KINDS[net.pick(*names)]
        net.to_rank(net.pick(*ranks, *[len(net.shape)] * 3 * (len(net.shape) in ranks)))
        step(net)
    return net
