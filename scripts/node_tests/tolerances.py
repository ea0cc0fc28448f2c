"""How far rounding alone can move a model's outputs, by Monte Carlo arithmetic.

No fixed tolerance would do. One that lets a Floor or a 30-node LayerNorm pass at 8 bits would also take a
Sigmoid for a HardSigmoid.
"""

from dataclasses import replace

import numpy as np

from npubench.models.executor import Executor
from npubench.models.graph import Array, Graph, Node, Tensors, TensorSpec
from npubench.quant.targets.ascend.operators import AVERAGING, SETTINGS

#: The spacing of each format, as a share of a value. int8's is a share of the tensor's largest value.
#: float32's is that of ONNX's own tolerance, since its answers come from other formulas and in other orders.
STEPS = {"float32": 1e-4, "float16": 2.0**-10, "bfloat16": 2.0**-7, "int8": 1 / 127}
_TRIALS = 8
_MARGIN = 2
# A few float32 steps at 1, which is all that log(1 + x) can tell of a tiny loss.
_FLOOR = 1e-6
# An attention mask is -inf to ONNX, the lowest float32 to ONNX Runtime, and -65504 in fp16.
_MASK, _HALF_MASK = 1e8, 6e4


def distance(expected: Array, actual: Array) -> float:
    """The root mean square of the differences. Equal infinities, NaNs and masks do not differ."""
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    same |= (expected < -_MASK) & (actual < -_HALF_MASK)
    with np.errstate(all="ignore"):
        errors = np.where(same, 0, np.nan_to_num(expected - actual, nan=np.inf, posinf=np.inf, neginf=np.inf))
        return float(np.sqrt(np.square(errors).sum() / max(1, errors.size)))


def tolerances(graph: Graph, feeds: Tensors, formats: set[str]) -> dict[str, dict[str, float]]:
    """For each format and output: twice the most that it moves when every value is a step off."""
    noisy, shaken = _with_noise(graph)
    executor = Executor(noisy, threads=1, optimise=False)
    silence = {f"{x.name}/noise": np.zeros(x.shape, x.dtype) for x in shaken}
    clean = executor.run(feeds | silence)
    found = {}
    for number_format in formats:
        random = np.random.default_rng(0)
        steps = {x.name: _steps(clean[f"{x.name}/noisy"], number_format) for x in shaken}
        if number_format == "int8":
            steps |= _coarser_steps(graph, clean, steps)
        # An output whose shape depends on the data takes no noise, and is still rounded.
        most = {
            name: distance(step := _steps(clean[result], number_format), 0 * step)
            for name, result in zip(graph.outputs, noisy.outputs, strict=False)
        }
        for _ in range(_TRIALS):
            noise = {
                f"{x.name}/noise": np.asarray(steps[x.name] * random.choice((-1, 1), x.shape), x.dtype)
                for x in shaken
            }
            moved = executor.run(feeds | noise)
            for name, result in zip(graph.outputs, noisy.outputs, strict=False):
                if moved[result].shape == clean[result].shape:
                    # A step off may leave an operator's domain, which excuses nothing.
                    finite = np.isfinite(moved[result]) & np.isfinite(clean[result])
                    most[name] = max(most[name], distance(clean[result][finite], moved[result][finite]))
        found[number_format] = {name: _MARGIN * each + _FLOOR for name, each in most.items()}
    return found


def _steps(values: Array, number_format: str) -> Array:
    if values.dtype.kind != "f":
        return np.zeros(values.shape)
    sizes = np.where(np.isfinite(values) & (values > -_MASK), np.abs(values), 0)
    return STEPS[number_format] * np.where(number_format == "int8", sizes.max(initial=0), sizes)


def _coarser_steps(graph: Graph, clean: Tensors, steps: Tensors) -> Tensors:
    """Compass stores an average at its input's scale, and an inner Softmax as powers of two."""
    coarser = {}
    for node in graph.nodes:
        if (name := node.outputs[0]) in steps and node.op in AVERAGING:
            coarser[name] = np.full_like(steps[name], steps[node.inputs[0]].max(initial=0))
        elif name in steps and node.op == "Softmax" and graph.consumers()[name]:
            coarser[name] = np.maximum(steps[name], clean[f"{name}/noisy"] / 2)
    return coarser


def _with_noise(graph: Graph) -> tuple[Graph, list[TensorSpec]]:
    """`graph` with an input added to each float tensor. Its outputs are the model's, then those sums."""
    settings = {node.input(index) for node in graph.nodes for index in SETTINGS.get(node.op, ())}
    shaken = [x for x in graph.specs.values() if x.dtype in ("float32", "float64") and x.name not in settings]
    noisy = {x.name: f"{x.name}/noisy" for x in shaken}
    nodes = [replace(node, inputs=[noisy.get(name, name) for name in node.inputs]) for node in graph.nodes]
    # ONNX Runtime puts the nodes in order.
    nodes += [Node(f"{name}/add", "Add", [name, f"{name}/noise"], [total]) for name, total in noisy.items()]
    noises = {f"{x.name}/noise": replace(x, name=f"{x.name}/noise") for x in shaken}
    outputs = list(dict.fromkeys([*(noisy.get(name, name) for name in graph.outputs), *noisy.values()]))
    inputs, specs = [*graph.inputs, *noises], graph.specs | noises
    return replace(graph, nodes=nodes, inputs=inputs, outputs=outputs, specs=specs), shaken
